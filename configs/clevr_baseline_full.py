"""CNN+LSTM with stacked attention, at the original's size. Needs a GPU.

jtrain train --config=clevr_baseline_full \\
    --config.data.train=CLEVR_train_questions.json --config.data.valid=CLEVR_val_questions.json
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine_full")
    config.steps = 400_000
    config.model.architecture = "cnn_lstm_sa"
    config.optimizer.learning_rate = 5e-4
    return config
