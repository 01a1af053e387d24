"""`jtrain check`: compiling a config's steps for hardware that is not there, to see their memory and collectives."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jtrain.data.pipeline.batches import BatchReader, HostBatch
from jtrain.data.source import Source
from jtrain.evaluation.evaluator import eval_step
from jtrain.training import steps
from jtrain.training.job import Job


def trace_steps(job: Job) -> dict[str, jax.stages.Traced]:
    """Trace a job's steps for its devices from shapes alone, each at its largest bucket.

    The steps are `train`, `eval` if there is validation data, and `refresh` if the recipe trains in rounds.
    """
    devices, state, settings = job.devices, job.templates, job.config.settings

    def batch(sources: Iterable[Source], seed: int | None = None, micro_batches: int = 1) -> dict[str, Any]:
        return devices.batch_template(_largest_row(sources, seed), settings.batch_size, micro_batches)

    train = devices.jit(steps.train_step, (devices.shardings(state), devices.replicated), donate=True)
    traced = {"train": train.trace(state, batch([job.training], settings.seed, settings.optimizer.accumulate))}
    if validation := [source for source in job.validation.values() if len(source)]:
        evaluate = devices.jit(functools.partial(eval_step, recipe=job.recipe))
        traced["eval"] = evaluate.trace(state.variables, batch(validation))
    if job.rounds:
        refresh = devices.jit(steps.refresh_step, devices.shardings(state), donate=True)
        traced["refresh"] = refresh.trace(state, batch([job.training]))
    return traced


def _largest_row(sources: Iterable[Source], seed: int | None) -> HostBatch:
    """Read one example of each bucket, and return the one with the most bytes as a batch of one row."""
    rows = (
        BatchReader(source, [np.array([first])], range(1), seed)(0)
        for source in sources
        for first in np.unique(source.buckets(), return_index=True)[1]
    )
    return max(rows, key=lambda row: sum(x.nbytes for x in row.values()))
