"""A small network that matches primitives to a shape, trained on random programs. Takes minutes on a laptop.

jtrain train --config=csg
jtrain predict runs/csg-demo shape.binvox
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("csg")
    config.steps = 2000
    config.batch_size = 32
    config.log_every = 100
    config.eval_every = config.checkpoint.every = 500
    config.eval_examples = 192

    config.model.update(architecture="matcher", embedding=64, decoder_hidden=128)

    config.optimizer.update(name="adamw", learning_rate=4e-3, weight_decay=0.01, clip_norm=20.0)
    config.optimizer.update(schedule="cosine", warmup_steps=50)
    return config
