"""The execution engine at the original's size, on ResNet-101's features. Needs a GPU.

jtrain train --config=clevr_engine_full --config.start.generator=runs/clevr_generator_full \\
    --config.data.train=CLEVR_train_questions.json --config.data.valid=CLEVR_val_questions.json
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_generator_full")
    config.steps = 200_000
    config.eval_every = 10_000
    config.data.update(first=None, buckets=1)
    config.model.architecture = "engine"
    # The paper's learning rate. At the 5e-4 of the original's script, several users report a stall near 50%.
    config.optimizer.learning_rate = 1e-4
    return config
