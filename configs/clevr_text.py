"""A small generator and engine for questions about the letters on objects. Both learn from true programs.

jtrain train --config=clevr_text
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine")
    config.steps = 4000
    config.eval_every = 1000
    config.train.on_programs = True
    config.loss.reconstruction_weight = 1.0
    config.model.update(architecture="joint", task="text")
    config.model.text.hidden = 96
    config.model.tokens.update(hidden=48, channels=32)
    config.optimizer.groups = [{"match": "^generator/", "clip_norm": 1.0}]
    return config
