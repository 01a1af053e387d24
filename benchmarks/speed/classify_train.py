"""One whole update of a classifier: forward, masked loss, backward and the optimiser."""

from typing import Any

import numpy as np
from ml_collections import ConfigDict

import jtrain
from benchmarks.support import peer
from benchmarks.support.options import Options
from benchmarks.support.updates import time_updates


def densenet(options: Options) -> dict[str, Any]:
    """At CheXpert's size. vietocr's environment has torchvision."""
    return _time(jtrain.get_config("chexpert"), "vietocr", options)


def vit(options: Options) -> dict[str, Any]:
    """The peer has no moving average, layer-wise decay or clipping, so neither has this."""
    keys = {"model.backbone": "vit_tiny_patch16_224", "data.tasks": jtrain.get_config("chexpert").data.tasks}
    keys |= {"optimizer.ema_decay": None, "optimizer.layer_decay": 1.0, "optimizer.clip_norm": None}
    return _time(jtrain.get_config("classify_finetune", keys), "timm", options)


def _time(config: ConfigDict, environment: str, options: Options) -> dict[str, Any]:
    rows = config.batch_size
    size = config.data.size
    rng = np.random.default_rng(0)
    batch = {
        "image": rng.integers(0, 256, (rows, size, size, 3), np.uint8),
        "labels": rng.integers(-1, 2, (rows, len(config.data.tasks))).astype(np.float32),
        "weight": np.ones(rows, np.float32),
        "mask": np.ones(rows, bool),
    }
    settings = {"image_shape": [rows, 3, size, size], "labels": batch["labels"].tolist()}
    other = peer.Peer(environment, "classifier_train", settings | {"backbone": config.model.backbone})
    timing = time_updates(config, batch, other, options, 5)
    return timing | {"work": f"{rows} images of {size} x {size} px and {len(config.data.tasks)} tasks"}
