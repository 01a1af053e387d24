"""One whole update of the VGG-transformer: forward, loss, backward and Adam, with dropout and BatchNorm training."""

from pathlib import Path
from typing import Any

import numpy as np

import jtrain
from benchmarks import peer
from benchmarks.updates import time_updates
from jtrain.data.vocabulary import END, RESERVED

ROWS, HEIGHT, WIDTH, CHARACTERS = 16, 32, 160, 20

# vietocr's own pins no longer install; its model, loss and schedule need only these.
INSTALLS = [["torch==2.14.1", "torchvision==0.29.1", "einops"], ["--no-deps", "vietocr==0.3.13"]]


def run() -> dict[str, Any]:
    python = peer.environment("vietocr", INSTALLS)
    config = jtrain.get_config("ocr_vietocr", {"batch_size": ROWS, "data.demo_lines": ROWS})
    tokens = RESERVED + len(config.data.vocabulary)

    # VietOCR's rows are two longer than their text, so ours get a column of padding to match.
    rng = np.random.default_rng(0)
    targets = np.zeros((ROWS, CHARACTERS + 2), np.int32)
    targets[:, :CHARACTERS], targets[:, CHARACTERS] = rng.integers(RESERVED, tokens, (ROWS, CHARACTERS)), END
    batch = {
        "image": rng.integers(0, 256, (ROWS, HEIGHT, WIDTH, 3), np.uint8),
        "width": np.full(ROWS, WIDTH, np.int32),
        "targets": targets,
        "mask": np.ones(ROWS, bool),
    }
    settings = {
        "model": config.model.to_dict(),
        "tokens": tokens,
        "image_shape": [ROWS, 3, HEIGHT, WIDTH],
        "targets": targets.tolist(),
    }
    timing = time_updates(config, batch, python, Path(__file__).parent / "peers" / "vietocr_train.py", settings, 9)
    return timing | {"shape": f"{ROWS} x {HEIGHT} x {WIDTH}, {CHARACTERS} characters, {config.precision}"}
