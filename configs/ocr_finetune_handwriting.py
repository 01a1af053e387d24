"""Fine-tunes the pretrained reader on handwritten lines. Takes up to an hour on two cores.

jtrain train --config=ocr_finetune_handwriting --config.data.train=LINES
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("ocr_finetune")
    config.steps = 9000  # The reader has seen no handwriting. This length was chosen for about 5,000 lines.
    config.log_every = 200
    config.eval_every = 3000

    config.data.valid_share = 0.05
    config.data.straighten = True
    config.data.stretch = 1.375  # Tall loops and accents leave the letters small, with few frames each.
    config.augment.warp = 0.0
    config.augment.distort = 0.8
    config.augment.fade = 0.2

    config.optimizer.learning_rate = 1.5e-3
    return config
