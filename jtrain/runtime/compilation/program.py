"""`Program`: a function that is compiled ahead of time for each shape of batch, so that the caller knows when."""

import threading
from typing import Any

import jax

from jtrain.runtime import process


class Program:
    """A `jit` or `pmap` function with its executables. Several threads may call it.

    Only its last argument may change shape from one call to the next.
    """

    def __init__(self, function: Any, compiler_options: dict[str, Any]) -> None:
        self._function = function
        self._options = compiler_options
        self._executables: dict[tuple, jax.stages.Compiled] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """Return the number of shapes that are ready."""
        return len(self._executables)

    def __call__(self, *arguments: Any) -> Any:
        return (self._executables.get(_shapes(arguments[-1])) or self.compile(*arguments))(*arguments)

    def trace(self, *arguments: Any) -> jax.stages.Traced:
        """Trace the function. `pmap`'s result cannot do that itself, so it goes inside a `jit`."""
        jitted = self._function if hasattr(self._function, "trace") else jax.jit(self._function)
        return jitted.trace(*arguments)

    def is_ready(self, last_argument: Any) -> bool:
        return _shapes(last_argument) in self._executables

    def compile(self, *arguments: Any) -> jax.stages.Compiled:
        """Return the executable for these arguments. The first call traces, and compiles unless JAX's cache has it."""
        shapes = _shapes(arguments[-1])
        with self._lock:
            if shapes not in self._executables:
                process.release_freed_memory()
                self._executables[shapes] = self._function.lower(*arguments).compile(self._options)
                process.release_freed_memory()
        return self._executables[shapes]


def _shapes(tree: Any) -> tuple:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *((x.shape, x.dtype) for x in leaves)
