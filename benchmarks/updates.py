"""Whole training updates, in turns with a peer's."""

import time
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from benchmarks import peer
from jtrain.core import runtime
from jtrain.core.job import Job
from jtrain.core.steps import train_step
from jtrain.data.batches import HostBatch


def time_updates(
    config: ConfigDict, batch: HostBatch, python: Path, script: Path, settings: dict[str, Any], rounds: int
) -> dict[str, Any]:
    """The peer's `script` answers each request with its `name` and its number of `weights`, which must be ours."""
    runtime.start(config)
    job = Job(config)
    state = job.first_state()
    program = job.devices.training_program(train_step, state)
    began = time.perf_counter()
    program.compile(state, batch)
    compile_seconds = time.perf_counter() - began

    def update() -> None:
        nonlocal state
        state, report = jax.block_until_ready(program(state, batch))
        assert not report.skipped

    with peer.start(python, script, settings | {"device": "cuda" if jax.default_backend() == "gpu" else "cpu"}) as ask:
        about = ask()
        assert about["weights"] == sum(weight.size for weight in jax.tree.leaves(state.params))
        timing = peer.time_in_turns(update, ask, warm_up=2, rounds=rounds)
    ours = f"jax {jax.__version__} on {job.devices}"
    return timing | {"compile_seconds": round(compile_seconds, 1), "ours": ours, "peer": about["name"]}
