"""A small generator and engine, trained together by REINFORCE from questions and answers alone.

jtrain train --config=clevr_joint --config.init_from=runs/clevr_engine-demo
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine")
    config.steps = 2000
    config.batch_size = 64
    config.log_every = 100
    config.eval_every = 500
    config.model.kind = "joint"
    config.reinforce.decay = 0.99
    config.optimizer.update(learning_rate=5e-4, warmup_steps=50)
    # Its gradient is a sum over the batch, and would otherwise use up all that clipping allows the engine.
    config.optimizer.groups = [{"match": "^generator/", "clip_norm": 1.0}]
    return config
