"""The generator and engine at the original's size, trained together by REINFORCE. Needs a GPU.

jtrain train --config=clevr_joint_full --config.init_from=runs/clevr_engine_full \\
    --config.data.train=CLEVR_train_questions.json --config.data.valid=CLEVR_val_questions.json
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine_full")
    config.steps = 100_000
    config.model.architecture = "joint"
    config.reinforce.decay = 0.99
    config.optimizer.learning_rate = 5e-5
    return config
