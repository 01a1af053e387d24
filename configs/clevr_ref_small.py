"""IEP-Ref's engine, of residual modules, at a small size. Learns from pixels, in minutes on a laptop.

jtrain train --config=clevr_ref_small
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_ref")
    config.steps = 4000
    config.eval_every = 1000
    config.train.on_programs = False
    config.model.architecture = "engine"
    config.model.engine.update(modules="residual", kernel=3)

    config.optimizer.update(name="muon", beta2=0.99, schedule="linear")
    config.optimizer.groups = [{"match": "^engine/(first|second|merge)/", "stacked": True}]
    return config
