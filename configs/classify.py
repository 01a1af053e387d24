"""A small ResNet, trained from scratch on 64 px images. Takes minutes on a laptop.

jtrain train --config=classify
jtrain train --config=classify --config.data.train=FOLDER_OF_CLASSES_OR_CSV
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("classify")
    config.steps = 600
    config.batch_size = 32
    config.log_every = 50
    config.eval_every = 200

    config.data.size = 64
    config.augment.flip = True
    config.augment.zoom = 0.1
    config.model.backbone = "resnet10"
    config.model.width = 16

    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-3
    config.optimizer.weight_decay = 0.05
    config.optimizer.schedule = "cosine"
    config.optimizer.warmup_steps = 50
    return config
