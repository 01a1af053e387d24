"""The compact recogniser for printed lines, such as receipts. Trains in under half an hour on two cores.

jtrain train --config=ocr_print --config.data.train=train.txt --config.data.valid=val.txt
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("ocr")
    config.steps = 5000
    config.log_every = 200
    config.eval_every = 1250
    config.data.buckets = 6
    config.augment.warp = 0.5
    config.augment.distort = 0.3
    config.model.guided = True
    config.decode.method = "joint"
    config.decode.beam = 4
    return config
