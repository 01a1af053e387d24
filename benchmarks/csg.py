"""One update of CSGNet at the original's size, and the rendering of a batch of programs."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

import jtrain
from benchmarks import peer
from benchmarks.peers import csg_render
from benchmarks.updates import time_updates
from jtrain.recipes.csg import language, renderer, sampler
from jtrain.recipes.csg.language import SIDE, STOP

PROGRAMS = 330  # As in one of the original's updates.


def train() -> dict[str, Any]:
    config = jtrain.get_config("csg_net", {"data.demo_programs": PROGRAMS, "optimizer.accumulate": 1})
    rows, programs = config.batch_size, sampler.sample_programs("train", PROGRAMS)
    labels = np.pad(programs[programs[:, -1] != STOP][:rows], ((0, 0), (0, 1)), constant_values=STOP)
    batch, settings = {"tokens": labels, "mask": np.ones(rows, bool)}, {"labels": labels.tolist()}
    script = Path(__file__).parent / "peers" / "csg_train.py"
    python = peer.environment(*peer.PLAIN_TORCH)
    timing = time_updates(config, batch, python, script, settings | {"hidden": config.model.hidden}, 3)
    return timing | {"shape": f"{rows} programs of {programs.shape[1]} tokens at {SIDE}³, {config.precision}"}


def render() -> dict[str, Any]:
    """Each side stops at the form in which it holds a batch: ours at bits on the device, NumPy at one array."""
    programs = language.instructions()[sampler.sample_programs("train", PROGRAMS)]
    compiled = jax.jit(renderer.render, static_argnums=1)

    def in_numpy() -> np.ndarray:
        return np.stack([*map(csg_render.render, programs)])

    assert np.array_equal(renderer.unpack(np.asarray(compiled(programs, SIDE))), in_numpy())
    timing = peer.time_in_turns(lambda: compiled(programs, SIDE).block_until_ready(), in_numpy, warm_up=2, rounds=15)
    return timing | {"shape": f"{PROGRAMS} programs of 3, 5 and 7 tokens at {SIDE}³", "peer": f"numpy {np.__version__}"}
