"""A small CNN+LSTM with stacked attention, which uses no programs. Takes minutes on a laptop.

jtrain train --config=clevr_baseline
jtrain train --config=clevr_baseline --config.model.architecture=lstm
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine")
    config.model.architecture = "cnn_lstm_sa"
    return config
