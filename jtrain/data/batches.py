"""Batches from a source and a plan, read ahead by Grain."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence

import grain
import numpy as np

from jtrain.data.plan import Indices, TrainingPlan
from jtrain.data.source import Example, Source
from jtrain.errors import InputError

HostBatch = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class BatchReader:
    """Reads this host's `share` of the rows of each planned batch. A `seed` turns augmentation on."""

    source: Source
    plan: TrainingPlan | Sequence[Indices]
    share: range
    seed: int | None = None

    def __call__(self, step: int) -> HostBatch:
        indices = self.plan[step]
        own = indices[self.share.start : self.share.stop]
        # A host whose share is all padding still needs one example, for the bucket's shapes.
        examples = [self._read(int(index), step) for index in (own if len(own) else indices[:1])]
        return stack(examples, len(self.share), real=len(own))

    def _read(self, index: int, step: int) -> Example:
        rng = None if self.seed is None else np.random.default_rng([self.seed, step, index, 1])
        return self.source.example(index, rng) | {"index": np.array(index, np.int32)}


def stack(examples: Sequence[Example], rows: int, real: int) -> HostBatch:
    """Stack examples into `rows` rows, of which the first `real` are marked in `mask`.

    The rest repeat the first example: zeros could make a loss NaN, which no mask would hide.
    """
    shapes = [{name: list(np.shape(x)) for name, x in example.items()} for example in examples]
    if other := next((own for own in shapes if own != shapes[0]), None):
        raise InputError(
            f"One batch has an example of {shapes[0]} and another of {other}. "
            "Pad them alike in Source.example, or number their kinds in Source.buckets."
        )
    padded = [*examples, *[examples[0]] * (rows - len(examples))]
    return {name: np.stack([example[name] for example in padded]) for name in examples[0]} | {
        "mask": np.arange(rows) < real
    }


@contextlib.contextmanager
def prefetch(reader: BatchReader, steps: range, workers: int = 0) -> Iterator[Iterator[HostBatch]]:
    """Yield the batches of `steps` in order, from a background thread or from `workers` processes."""
    if not steps:
        yield iter(())
        return
    # Decoding holds the interpreter's lock for much of its time, so more threads would only slow the loop's own.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=8)
    dataset = grain.MapDataset.range(steps.start, steps.stop).map(reader).to_iter_dataset(options)
    if workers:
        pool = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
        dataset = dataset.mp_prefetch(pool, worker_init_fn=_follow_trainer)
    with contextlib.closing(iter(dataset)) as batches:
        yield batches


def _follow_trainer(worker: int, workers: int) -> None:
    """Make a worker live exactly as long as the trainer: through a stop signal to both, and not past a kill -9."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def exit_with_trainer() -> None:
        if trainer := multiprocessing.parent_process():
            trainer.join()
            os._exit(1)

    threading.Thread(target=exit_with_trainer, daemon=True).start()
