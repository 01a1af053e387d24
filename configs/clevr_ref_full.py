"""The engine for referring expressions, at IEP-Ref's size. Needs a GPU.

jtrain train --config=clevr_ref_full \\
    --config.data.train=clevr_ref+_train_refexps.json --config.data.valid=clevr_ref+_val_refexps.json
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine_full")
    config.steps = 450_000
    config.batch_size = 48
    config.checkpoint.metric = "iou"
    config.features.size = 320
    config.model.task = "expressions"
    # CLEVR-Ref+'s longest programs do not fit the 30 tokens that the original allows.
    config.decode.max_length = 40
    return config
