"""A 10-50-4 perceptron that learns fizzbuzz from the bits of 101 to 1023, and is scored on 1 to 100.

jtrain train --config=fizzbuzz && jtrain predict runs/fizzbuzz-demo 9 10 15
jtrain train --config=fizzbuzz --config.data.train=table.csv --config.epochs=300
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    # Like xor, this evaluates only at the end, so the scored rows do not choose the checkpoint.
    config = jtrain.get_config("xor")
    config.log_every = 5000
    config.data.demo = "fizzbuzz"
    config.model.hidden = [50]
    config.optimizer.learning_rate = 0.001
    return config
