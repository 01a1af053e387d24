"""Computing batches ahead of their use, with Grain."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from jtrain.logging_guard import keep_root_logger

_READ_AHEAD = 8
_READ_AHEAD_BYTES = 4_000_000_000
_PUT_AHEAD = 2
_TRIAL_SECONDS = 0.3
_SECONDS_FOR_A_WORKER = 1.5
"""The least work that repays starting a process."""


@contextlib.contextmanager
def prefetch(
    read: Callable[[int], Any],
    items: range,
    workers: int | None = 0,
    put: Callable[[Any], Any] | None = None,
    put_ahead: bool = True,
) -> Iterator[Iterator[Any]]:
    """Provide an iterator over `put(read(item))` for each item, in order.

    `read` runs ahead on one thread or, as `data.workers` says, in processes. `put` moves a batch to the devices. With
    `put_ahead` it runs on a thread of its own, and only two items ahead, since device memory is scarce. A CPU has no
    transfer to hide, and that thread would slow each step by milliseconds.
    """
    if not items:
        yield iter(())
        return
    from jtrain.data.pipeline.workers import count_workers, in_workers

    with contextlib.ExitStack() as stack:
        count = min(count_workers(workers), len(items)) if len(items) > 1 else 0
        remote = stack.enter_context(in_workers(read, count)) if count else None
        # Each worker has two items in hand, so that it need not wait for the next. Without workers, more threads
        # would only take the GIL from the training loop.
        threads = 2 * count if remote else 1
        results = _read_ahead(remote or read, items, threads, put if put_ahead else None)
        stack.callback(results.close)
        yield map(put, results) if put and not put_ahead else results


def on_all_cores(read: Callable[[int], Any], count: int, workers: int | None) -> Generator[Any, None, None]:
    """Yield `read(item)` for `count` items, in order, at a time when no step needs the cores.

    Unless `workers` is set, this thread begins, and its speed decides how many processes the rest is worth.
    """
    done = 0
    if workers is None:
        began = time.monotonic()
        while done < count and (not done or time.monotonic() - began < _TRIAL_SECONDS):
            yield read(done)
            done += 1
        workers = _count_workers_for((time.monotonic() - began) * (count - done) / max(done, 1))
    if not workers:
        yield from map(read, range(done, count))
        return
    with prefetch(read, range(done, count), workers) as results:
        yield from results


def _count_workers_for(seconds: float) -> int:
    worthwhile = int(seconds / _SECONDS_FOR_A_WORKER)
    if worthwhile < 2:
        return 0
    import loky

    return min(worthwhile, loky.cpu_count()) if loky.cpu_count() > 1 else 0


def _read_ahead(
    read: Callable[[int], Any], items: range, threads: int, put: Callable[[Any], Any] | None
) -> Generator[Any, None, None]:
    """Grain fills its whole buffer, so the first result is measured in order to limit that in bytes."""
    with keep_root_logger():
        import grain

    first = [read(items.start)]
    affordable = max(_READ_AHEAD_BYTES // max(_count_bytes(first), 1), 1)
    buffer = min(max(threads, _READ_AHEAD), affordable)

    def read_once(item: int) -> Any:
        return first.pop() if item == items.start else read(item)

    options = grain.ReadOptions(num_threads=min(threads, buffer), prefetch_buffer_size=buffer)
    dataset = grain.MapDataset.range(items.start, items.stop).map(read_once).to_iter_dataset(options)
    if put:
        dataset = grain.experimental.ThreadPrefetchIterDataset(dataset.map(put), prefetch_buffer_size=_PUT_AHEAD)
    with contextlib.closing(iter(dataset)) as results:
        yield from results


def _count_bytes(result: Any) -> int:
    """Add up the arrays in nested lists and dicts."""
    if isinstance(result, Mapping):
        return sum(map(_count_bytes, result.values()))
    if isinstance(result, list | tuple):
        return sum(map(_count_bytes, result))
    return getattr(result, "nbytes", 0)
