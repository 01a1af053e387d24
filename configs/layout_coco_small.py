"""A small Text2Scene on MiniLM, whose upper layers are fine-tuned. For a few thousand images and two cores.

jtrain train --config=layout_coco_small --config.data.train=annotations/captions_val2017.json
"""

from ml_collections import ConfigDict

import jtrain


def get_config() -> ConfigDict:
    config = jtrain.default_config("layout")
    config.steps = 1600
    config.batch_size = 32
    config.log_every = 100
    config.eval_every = 400

    config.data.update(max_tokens=18, buckets=2)
    config.model.bert = "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
    config.model.update(canvas=28, channels=[16, 32], decoder_hidden=64, grid=7)
    config.model.update(additions=True, inventory=6, head="box")
    config.loss.update(class_weight=1.0, inventory_weight=2.0, position_weight=40.0, scale_weight=40.0)
    # F3 prefers recall, so it is highest with many unlikely objects. At 0.5, only likely ones are placed.
    config.decode.threshold = 0.1

    config.optimizer.update(name="adam", learning_rate=2e-3, clip_norm=5.0)
    config.optimizer.update(schedule="step", decay_factor=0.5, decay_every=400, warmup_steps=50)
    config.optimizer.groups = [
        {"match": "^text/bert/(words|positions|segments|norm|layers_[0-3])/", "frozen": True},
        {"match": "^text/", "name": "adamw", "learning_rate": 1e-4, "schedule": "linear", "clip_norm": 5.0},
    ]
    return config
