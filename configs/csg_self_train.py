"""Self-training of a `csg` run, on shapes that have no programs. Takes minutes on a laptop.

jtrain train --config=csg_self_train --config.init_from=runs/csg-demo --config.data.train=chairs.h5
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("csg")
    config.steps = 800
    config.batch_size = 32
    config.log_every = 50
    config.eval_every = "1 epoch"
    config.eval_examples = 100
    config.checkpoint.every = 200
    config.early_stopping.update(metric="loss", patience=3)  # As in the original, this ends a round.

    config.data.demo_examples = 400
    config.model.update(architecture="matcher", embedding=64, decoder_hidden=128)
    config.self_training.update(round_steps=200, real_share=0.5, refine=2)

    config.optimizer.update(name="adamw", learning_rate=2e-3, weight_decay=0.01, clip_norm=20.0)
    config.optimizer.update(schedule="cosine", warmup_steps=10)
    return config
