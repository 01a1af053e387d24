"""One whole update of the VGG-transformer: forward, loss, backward and Adam, with dropout and BatchNorm training."""

import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jtrain
from benchmarks import peer
from jtrain.core import runtime
from jtrain.core.job import Job
from jtrain.core.steps import train_step
from jtrain.data.vocabulary import END, RESERVED

ROWS, HEIGHT, WIDTH, CHARACTERS = 16, 32, 160, 20

# vietocr's own pins no longer install; its model, loss and schedule need only these.
_INSTALLS = [["torch==2.14.1", "torchvision==0.29.1", "einops"], ["--no-deps", "vietocr==0.3.13"]]


def run() -> dict[str, Any]:
    python = peer.environment("vietocr", _INSTALLS)
    config = jtrain.get_config("ocr_vietocr", {"batch_size": ROWS, "data.demo_lines": ROWS})
    runtime.start(config)
    job = Job(config)
    state = job.first_state()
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
    program = job.devices.training_program(train_step, state)
    began = time.perf_counter()
    program.compile(state, batch)
    compile_seconds = time.perf_counter() - began

    def update() -> None:
        nonlocal state
        state, report = jax.block_until_ready(program(state, batch))
        assert not report.skipped

    settings = {
        "model": config.model.to_dict(),
        "tokens": tokens,
        "image_shape": [ROWS, 3, HEIGHT, WIDTH],
        "targets": targets.tolist(),
        "device": "cuda" if jax.default_backend() == "gpu" else "cpu",
    }
    with peer.start(python, Path(__file__).parent / "peers" / "vietocr_train.py", settings) as ask:
        about = ask()
        assert about["weights"] == sum(weight.size for weight in jax.tree.leaves(state.params))
        timing = peer.time_in_turns(update, ask, warm_up=2, rounds=9)
    return timing | {
        "compile_seconds": round(compile_seconds, 1),
        "shape": f"{ROWS} x {HEIGHT} x {WIDTH}, {CHARACTERS} characters, {config.precision}",
        "ours": f"jax {jax.__version__} on {job.devices}",
        "peer": about["name"],
    }
