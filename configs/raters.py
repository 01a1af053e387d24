"""One label from several raters: a random vote at each visit, and a second validation set that is densely labelled.

jtrain train --config=raters --config.data.train=train.csv --config.data.valid=valid.csv --config.data.dense=dense.csv
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("classify")
    config.data.votes = "labels"
    config.checkpoint.metric = "auprc_dense"
    return config
