"""The original's engine, of residual modules, at a small size. Takes minutes on a laptop.

jtrain train --config=clevr_engine_small

On demo data it reads fixed features of each scene, as the original reads a frozen ResNet's.
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("clevr_engine")
    config.steps = 12_000
    config.batch_size = 64
    config.data.update(demo_examples=64_000, demo_grid=4)

    config.model.engine.update(modules="residual", width=32, kernel=3)
    config.model.classifier.update(projection=64, pool=4, hidden=[128], norm=True)

    # At 4e-3, two seeds in three stay near 70%.
    config.optimizer.update(name="muon", learning_rate=1.5e-3, beta2=0.99, schedule="linear")
    config.optimizer.groups = [{"match": "^engine/(first|second|merge)/", "stacked": True}]
    return config
