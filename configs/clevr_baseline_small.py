"""The original's stacked attention at a small size, on fixed features of the demo scenes. Takes minutes on a laptop.

jtrain train --config=clevr_baseline_small
jtrain train --config=clevr_baseline_small --config.model.architecture=lstm
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine_small")
    config.model.architecture = "cnn_lstm_sa"
    config.model.text.hidden = 96
    config.optimizer.update(learning_rate=4e-3, groups=[])
    return config
