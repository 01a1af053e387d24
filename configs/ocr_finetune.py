"""Fine-tunes the pretrained reader `latin_print` on your own lines. A few dozen are enough.

jtrain train --config=ocr_finetune --config.data.train=LINES
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("ocr")
    config.init_from = "latin_print"
    config.model = jtrain.get_config("latin_print").model
    config.steps = None  # With `epochs` unset too, the length follows the amount of data.
    config.batch_size = 16
    config.log_every = 100
    config.eval_every = 0

    # Rendered lines keep the characters that a small set lacks. Many more would teach it the few fonts that they have.
    config.data.degrade = True
    config.data.rendered_lines = 1000
    config.data.random_text = 0.5
    config.data.real_share = 0.85

    config.augment.warp = 0.5
    config.augment.distort = 0.3
    config.augment.fade = 0.8
    config.model.dropout = 0.1
    config.model.encoder_dropout = 0.1

    config.decode.method = "joint"
    config.decode.beam = 4

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 1e-3
    config.optimizer.warmup_steps = 30
    return config
