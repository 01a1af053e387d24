"""A small generator and engine that segment what an expression refers to. Both learn from true programs.

jtrain train --config=clevr_ref
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine")
    config.steps = 10_000
    config.checkpoint.metric = "iou"
    config.train.on_programs = True
    config.model.update(architecture="joint", task="expressions")
    config.model.text.hidden = 96
    config.model.mask.update(size=[64, 80], widths=[16, 8])
    config.optimizer.groups = [{"match": "^generator/", "clip_norm": 1.0}]
    return config
