"""A 2-8-2 perceptron that learns exclusive or.

jtrain train --config=xor && jtrain predict runs/xor-demo 0,1
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("mlp")
    config.epochs = 5000
    config.batch_size = 32
    config.log_every = 500
    config.eval_every = 0
    config.checkpoint.every = 10_000

    config.data.demo = "xor"
    config.model.hidden = [8]  # With the original's 2 units, training often gets stuck.
    config.optimizer.name = "sgd"
    config.optimizer.learning_rate = 0.01
    return config
