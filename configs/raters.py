"""One label from several raters. Training draws a random vote, and a second validation set has many votes per image.

jtrain train --config=raters --config.data.train=train.csv --config.data.valid=valid.csv --config.data.dense=dense.csv
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("classify")
    config.data.votes = "labels"
    config.checkpoint.metric = "auprc_dense"
    return config
