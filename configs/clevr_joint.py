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
    config.model.architecture = "joint"
    config.reinforce.decay = 0.99
    config.optimizer.update(learning_rate=5e-4, warmup_steps=50)
    # The generator is clipped separately. Its gradient is a noisy sum over the batch, and would dominate a shared norm.
    config.optimizer.groups = [{"match": "^generator/", "clip_norm": 1.0, "learning_rate": 1e-4}]
    return config
