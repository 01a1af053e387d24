"""Whole training updates, in turns with a peer's."""

import time
from collections.abc import Callable
from typing import Any

import jax
from ml_collections import ConfigDict

from benchmarks.support import peer
from benchmarks.support.options import Options
from jtrain.data.pipeline.batches import HostBatch
from jtrain.runtime import process
from jtrain.training.job import Job


@process.tuned_process()
def time_updates(
    config: ConfigDict, batch: HostBatch, other: peer.Peer, options: Options, rounds: int
) -> dict[str, Any]:
    config.precision = options.precision
    job = Job(config)
    update, compile_seconds = compile_update(job, batch)
    with other.started(options) as sides:
        for ask in sides.values():
            assert ask("weights") == sum(weight.size for weight in jax.tree.leaves(job.templates.params))
        return peer.compare(update, sides, rounds) | {"compile_seconds": compile_seconds}


def compile_update(job: Job, batch: HostBatch) -> tuple[Callable[[], None], float]:
    """Return a function that makes the next update, from the host's batch, and the seconds that compiling took."""
    state = job.first_state()
    program = job.training_program()
    began = time.perf_counter()
    program.compile(state, job.devices.put_for_training(batch))
    seconds = round(time.perf_counter() - began, 1)

    def update() -> None:
        nonlocal state
        state, report = program(state, job.devices.put_for_training(batch))
        # All results of a program are ready at once, and asking each of a thousand arrays takes milliseconds.
        assert not report.skipped

    return update, seconds
