"""Self-critical training of a `caption` run, with CIDEr-D as the reward. Takes minutes on a laptop.

jtrain train --config=caption_scst --config.init_from=runs/caption-demo
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.get_config("caption")
    config.steps = 300
    config.eval_every = 100
    config.reinforce.reward = "cider"
    # Label smoothing puts a tenth of the probability on random words, which would spoil most samples at temperature 1.
    config.reinforce.temperature = 0.5
    config.optimizer.update(name="adam", learning_rate=3e-4, weight_decay=0.0, warmup_steps=20)
    return config
