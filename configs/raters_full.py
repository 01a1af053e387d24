"""hypetrain's classifier of raters' votes: DenseNet-121 from ImageNet, at its settings. Sized for a GPU.

jtrain train --config=raters_full \\
    --config.data.train=train.csv --config.data.valid=valid.csv --config.data.dense=dense.csv
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("classify")
    config.epochs = 50  # The original trains until it is stopped.
    config.batch_size = 16
    config.eval_every = config.checkpoint.every = 300
    config.checkpoint.update(keep=10, metric="auprc_dense")
    config.data.update(votes="labels", mean=[0.0] * 3, deviation=[1.0] * 3)
    config.model.backbone = "densenet121"
    config.model.pretrained = "timm/densenet121.tv_in1k@f0d0f2698a02cb133b09d48396db6e1e46fe9f3b"
    config.optimizer.update(name="adam", learning_rate=1e-4)
    return config
