"""The compact recogniser for handwritten lines, with straightening, random distortion and joint decoding.

jtrain train --config=ocr_handwriting --config.data.train=train.txt --config.data.valid=val.txt
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("ocr")
    config.steps = 10_000
    config.batch_size = 8
    config.log_every = 200
    config.eval_every = 2500

    config.data.straighten = True
    config.data.buckets = 6
    config.augment.warp = 0.0
    config.augment.distort = 0.8

    config.model.guided = True
    config.model.feedforward = 512
    config.model.dropout = 0.05
    config.model.encoder_dropout = 0.0
    config.decode.method = "joint"
    config.decode.beam = 4
    config.optimizer.learning_rate = 2e-3
    config.optimizer.warmup_steps = 200
    return config
