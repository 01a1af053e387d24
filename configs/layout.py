"""A small Text2Scene with a GRU, for sentences that state counts, sizes and relations. Takes minutes on a laptop.

jtrain train --config=layout
jtrain predict runs/layout-demo "a man riding a horse"
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("layout")
    config.steps = 900
    config.batch_size = 32
    config.log_every = 100
    config.eval_every = config.checkpoint.every = 300
    config.checkpoint.metric = "loss"  # On the demo data, unigram_f3 saturates long before training ends.

    config.data.update(max_tokens=16, buckets=1)
    config.model.update(embedding=32, encoder_hidden=48, canvas=16, channels=[8, 16], decoder_hidden=32, grid=8)
    config.model.additions = True

    config.optimizer.update(name="adamw", learning_rate=6e-3, weight_decay=0.01, clip_norm=5.0)
    config.optimizer.update(schedule="cosine", warmup_steps=50)
    return config
