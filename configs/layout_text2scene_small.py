"""Text2Scene's own network at a small size, without `model.additions`. Takes minutes on a laptop.

jtrain train --config=layout_text2scene_small
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("layout")
    config.steps = 1500
    config.eval_every = config.checkpoint.every = 500
    config.model.additions = False
    config.optimizer.name = "muon"
    return config
