"""Calling a function on several threads, for inputs that arrive one at a time."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def starmap_in_threads(function: Callable[..., T], calls: Iterable[tuple], threads: int) -> Iterator[T]:
    """Yield the results in order. Unlike `Executor.map`, it takes only two calls ahead for each thread."""
    in_flight = collections.deque[Future[T]]()
    with ThreadPoolExecutor(threads) as pool:
        for arguments in calls:
            in_flight.append(pool.submit(function, *arguments))
            if len(in_flight) >= 2 * threads:
                yield in_flight.popleft().result()
        yield from (future.result() for future in in_flight)
