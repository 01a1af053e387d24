"""3DCSGNet with the original sizes and settings, which can import its weights. Needs a GPU to train.

jtrain train --config=csg_net
jtrain import --config=csg_net model.pth --workdir=imported
"""

from ml_collections import ConfigDict

import jtrain

NUM_TRAJ = 5


def get_config() -> ConfigDict:
    config = jtrain.default_config("csg")
    config.epochs = 100
    config.batch_size = 22
    config.eval_every = config.checkpoint.every = "1 epoch"

    config.data.demo_examples = 700_000

    # Each of the original's trajectories is three batches, one of each length. Here every batch has all three.
    config.optimizer.update(name="adam", learning_rate=1e-3, clip_norm=20.0, accumulate=3 * NUM_TRAJ)
    config.plateau.update(metric="iou", patience=8, factor=0.2)
    config.early_stopping.update(metric="loss", patience=3)
    config.checkpoint.metric = "loss"
    return config
