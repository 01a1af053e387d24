"""One whole update of DenseNet-121 at CheXpert's size: forward, masked loss, backward and Adam."""

from pathlib import Path
from typing import Any

import numpy as np

import jtrain
from benchmarks import ocr_train, peer
from benchmarks.updates import time_updates


def run() -> dict[str, Any]:
    python = peer.environment("vietocr", ocr_train.INSTALLS)  # It has torchvision, and another would be 6 GB more.
    config = jtrain.get_config("chexpert")
    rows, size, rng = config.batch_size, config.data.size, np.random.default_rng(0)
    batch = {
        "image": rng.integers(0, 256, (rows, size, size, 3), np.uint8),
        "labels": rng.integers(-1, 2, (rows, len(config.data.tasks))).astype(np.float32),
        "weight": np.ones(rows, np.float32),
        "mask": np.ones(rows, bool),
    }
    settings = {"image_shape": [rows, 3, size, size], "labels": batch["labels"].tolist()}
    timing = time_updates(config, batch, python, Path(__file__).parent / "peers" / "densenet_train.py", settings, 5)
    return timing | {"shape": f"{rows} x {size} x {size}, {len(config.data.tasks)} tasks, {config.precision}"}
