"""Reading the planned batches from a source, and prefetching them with Grain."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from jtrain.data.pipeline.plan import Indices, TrainingPlan
from jtrain.data.source import Example, Source
from jtrain.errors import InputError
from jtrain.logging_guard import keep_root_logger

with keep_root_logger():
    import grain

HostBatch = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class BatchReader:
    """A function from a step to this host's rows of that step's batch.

    `share` is the range of rows that this host reads. A `seed` turns augmentation on: each example gets a random
    generator derived from the seed, the step and its index. Batches gain the fields `index` and `mask`.
    """

    source: Source
    plan: TrainingPlan | Sequence[Indices]
    share: range
    seed: int | None = None

    def __call__(self, step: int) -> HostBatch:
        indices = self.plan[step]
        local = indices[self.share.start : self.share.stop]
        # A host whose rows are all padding still reads one example, to get the bucket's shapes.
        examples = [self._read(int(index), step) for index in (local if len(local) else indices[:1])]
        return stack(examples, len(self.share), real=len(local))

    def _read(self, index: int, step: int) -> Example:
        rng = None if self.seed is None else np.random.default_rng([self.seed, step, index, 1])
        return self.source.example(index, rng) | {"index": np.array(index, np.int32)}


def stack(examples: Sequence[Example], rows: int, real: int) -> HostBatch:
    """Stack examples into a batch of `rows` rows, with a `mask` field that is True for the first `real`.

    The padding rows repeat the first example. Zeros could make a loss NaN, and multiplying by the mask would not remove
    that.
    """
    shapes = [{name: list(np.shape(x)) for name, x in example.items()} for example in examples]
    if other := next((shape for shape in shapes if shape != shapes[0]), None):
        raise InputError(
            f"One batch has an example of {shapes[0]} and another of {other}. "
            "Pad them to the same shapes in Source.example, or give them different buckets in Source.buckets."
        )
    padded = [*examples, *[examples[0]] * (rows - len(examples))]
    return {name: np.stack([example[name] for example in padded]) for name in examples[0]} | {
        "mask": np.arange(rows) < real
    }


@contextlib.contextmanager
def prefetch(reader: BatchReader, steps: range, workers: int = 0) -> Iterator[Iterator[HostBatch]]:
    """Provide an iterator over the batches of `steps`, read ahead by a thread or by `workers` processes."""
    if not steps:
        yield iter(())
        return
    # Decoding holds the GIL for much of the time, so more threads would only slow the training loop.
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=8)
    dataset = grain.MapDataset.range(steps.start, steps.stop).map(reader).to_iter_dataset(options)
    if workers:
        pool = grain.MultiprocessingOptions(num_workers=workers, per_worker_buffer_size=2)
        dataset = dataset.mp_prefetch(pool, worker_init_fn=_init_worker)
    with contextlib.closing(iter(dataset)) as batches:
        yield batches


def _init_worker(worker: int, workers: int) -> None:
    """Make a worker live exactly as long as the training process.

    It ignores the stop signals that reach the whole process group, and it exits if the training process is killed.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
