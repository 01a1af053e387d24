"""A small execution engine that learns from pixels, on true programs or on a frozen generator's.

jtrain train --config=clevr_engine
jtrain train --config=clevr_engine --config.start.generator=runs/clevr_generator-demo
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_generator")
    config.steps = 16_000
    config.batch_size = 32
    config.log_every = 500
    config.eval_every = 2000
    config.checkpoint.every = 2000
    config.data.buckets = 1
    config.model.architecture = "engine"
    config.optimizer.learning_rate = 4e-3
    return config
