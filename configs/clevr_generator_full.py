"""The program generator at the original's size, on the first 18,000 programs.

jtrain train --config=clevr_generator_full \\
    --config.data.train=CLEVR_train_questions.json --config.data.valid=CLEVR_val_questions.json
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("clevr")
    config.steps = 20_000
    config.batch_size = 64
    config.eval_every = 1000
    config.checkpoint.every = 1000
    config.data.update(first=18_000, valid_first=10_000, buckets=3)
    config.metrics.training_examples = 10_000
    config.features.backbone = "resnet101"
    config.model.architecture = "generator"
    config.optimizer.update(name="adam", learning_rate=5e-4)
    return config
