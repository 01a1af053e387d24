"""A small program generator, trained on true programs. Takes minutes on a laptop.

jtrain train --config=clevr_generator
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("clevr")
    config.steps = 4000
    config.batch_size = 64
    config.log_every = 100
    config.eval_every = 1000
    config.checkpoint.every = 1000
    config.data.buckets = 2
    config.decode.max_length = 24

    # The other laptop configs take their networks from here, so that each can start from another's run.
    config.model.architecture = "generator"
    config.model.text.update(embedding=32, hidden=160, layers=1)
    config.model.pixels.channels = [32, 64, 64]
    config.model.engine.update(modules="attention", width=32, stem_layers=1, stem_norm=True, kernel=1)
    config.model.baseline.attention = 64
    config.model.classifier.update(projection=16, hidden=[128])

    config.optimizer.update(name="adamw", learning_rate=6e-3, weight_decay=0.01, clip_norm=1.0)
    config.optimizer.update(schedule="cosine", warmup_steps=100)
    return config
