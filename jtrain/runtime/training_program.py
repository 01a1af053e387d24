"""The compiled training step, and moving its batches to the devices."""

import logging
import time
from collections.abc import Callable
from typing import Any

import jax

from jtrain.data.pipeline.batches import HostBatch
from jtrain.runtime import process

logger = logging.getLogger(__name__)

DeviceBatch = dict[str, jax.Array]


class TrainingProgram:
    """The training step, compiled ahead of time for each batch shape, so that logged speeds can exclude compilation.

    It takes batches that `put` has moved to the devices. Another thread may call `put`, ahead of the step.
    """

    def __init__(
        self, function: Any, put: Callable[[HostBatch], DeviceBatch], compiler_options: dict[str, Any]
    ) -> None:
        self._function, self.put, self._compiler_options = function, put, compiler_options
        self._compiled: dict[tuple, Callable] = {}

    def is_compiled_for(self, batch: DeviceBatch) -> bool:
        return _shapes(batch) in self._compiled

    def compile(self, state: Any, batch: DeviceBatch) -> None:
        began = time.perf_counter()
        process.release_freed_memory()
        self._compiled[_shapes(batch)] = self._function.lower(state, batch).compile(self._compiler_options)
        process.release_freed_memory()
        logger.info("Compiled training shape %d in %.1f s.", len(self._compiled), time.perf_counter() - began)

    def __call__(self, state: Any, batch: DeviceBatch) -> Any:
        if not self.is_compiled_for(batch):
            self.compile(state, batch)
        return self._compiled[_shapes(batch)](state, batch)


def _shapes(batch: DeviceBatch) -> tuple:
    return tuple((name, x.shape) for name, x in batch.items())
