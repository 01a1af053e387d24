"""CSGNet at a small size, on a coarser grid. Takes about half an hour on a laptop.

jtrain train --config=csg_net_small
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("csg")
    config.steps = 9000
    config.batch_size = 64
    config.log_every = 100
    config.eval_every = config.checkpoint.every = 1000
    config.eval_examples = 192

    config.data.grid = 16
    config.model.update(channels=[8, 24, 64], embedding=64, decoder_hidden=192, dropout=0.05, geometric_init=True)
    config.decode.beam = 50  # With the original's 10, a network this small only matches the nearest training shape.

    config.optimizer.update(name="muon", learning_rate=3e-3, weight_decay=0.1, clip_norm=20.0)
    config.optimizer.update(schedule="linear", warmup_steps=50)
    # At the full rate, these two tables would soon lose the geometry that they start with.
    config.optimizer.groups = [{"match": "^(output/kernel|embed/)", "name": "adamw", "learning_rate": 1e-4}]
    return config
