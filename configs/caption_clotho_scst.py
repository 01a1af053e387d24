"""Self-critical training of a `caption_clotho` run, at AudioCaption's settings. Needs a GPU.

jtrain train --config=caption_clotho_scst --config.init_from=runs/caption_clotho \\
    --config.data.train=clotho_captions_development.csv --config.data.audio=development

The original's DCASE 2021 entry starts from a run whose encoder was pretrained: see `caption_clotho`.
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("caption_clotho")
    config.epochs = 100
    config.reinforce.reward = "cider"
    config.loss.scheduled_sampling = None
    config.optimizer.update(learning_rate=5e-5, clip_norm=None, schedule="constant", warmup_steps=0)
    return config
