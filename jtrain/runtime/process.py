"""Process-wide settings. `jtrain.train` and the command line change them with `tuned_process`, which restores them.

Loading a model and predicting with it change none. docs/python.md says what cannot be fully restored.
"""

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jtrain.data import cache
from jtrain.errors import warn_once
from jtrain.logging_guard import keep_root_logger
from jtrain.runtime.compilation import compiled_cache
from jtrain.runtime.messages import show_messages
from jtrain.runtime.plugins import may_use_accelerator, skipping_idle_cuda

# Options of glibc's `mallopt`, from malloc.h.
_M_MXFAST = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
# Aligning a block cuts small fragments off it. Fast bins would keep those from merging back, which would leave the
# block too small to reuse. Each thread keeps its own arena: sharing one made compiling and steps a fifth slower.
_KEEP_FREED_MEMORY = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_MXFAST: 0}
# After any `mallopt`, glibc stops adapting its two thresholds. These are the highest values that it would give them.
_DEFAULTS = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20, _M_MXFAST: 128}

_is_tuned = False


@contextlib.contextmanager
def tuned_process() -> Iterator[None]:
    """Show jtrain's messages, cache compiled programs and reuse freed memory, as `train` does, until the block ends.

    Enter it before JAX first computes anything. It may nest.

    Example:
        >>> with jtrain.tuned_process():
        ...     jtrain.load("runs/xor").predict("0,1")[0]["class"]
        'different'
    """
    global _is_tuned
    if _is_tuned:
        yield
        return
    _is_tuned = True
    try:
        with keep_root_logger(), show_messages(), caching_compilations(), _keep_freed_memory(), skipping_idle_cuda():
            yield
    finally:
        _is_tuned = False


def keeps_freed_memory() -> bool:
    """Tell whether the allocator is tuned. The steps then run on a CPU."""
    return _is_tuned and _glibc() is not None


def release_freed_memory() -> None:
    """Return to the system what compiling or evaluating has freed, which the tuned allocator would keep."""
    libc = _glibc() if _is_tuned else None
    if libc:
        libc.malloc_trim(0)


@contextlib.contextmanager
def caching_compilations() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        users_folder = jax.config.values["jax_compilation_cache_dir"]
        if users_folder is None:
            _cache_in_own_folder(stack)
        elif users_folder and compiled_cache.others_can_write(Path(users_folder)):
            warn_once(
                f"JAX's cache in {users_folder} is not used, because other users can write there and it holds machine "
                "code. Name a folder of your own in JAX_COMPILATION_CACHE_DIR, or unset that."
            )
            _set_cache_folder(stack, None)
        yield


def _cache_in_own_folder(stack: contextlib.ExitStack) -> None:
    try:
        folder = compiled_cache.open_folder()
    except OSError as error:
        cache.warn_unwritable(error)
        return
    compiled_cache.trim(folder)
    stack.enter_context(compiled_cache.replacing_damaged(folder))
    _set_cache_folder(stack, os.fspath(folder))
    _set_option(stack, "jax_persistent_cache_min_compile_time_secs", 0.2)
    # XLA takes the path of its tuned kernels as text, and writes that in UTF-8. The locale may spell it otherwise.
    if os.fsencode(folder) != os.fspath(folder).encode(errors="replace"):
        _set_option(stack, "jax_persistent_cache_enable_xla_caches", "none")


def _set_cache_folder(stack: contextlib.ExitStack, folder: str | None) -> None:
    # JAX opens its cache once, so it must be reset whenever the folder changes.
    compilation_cache.reset_cache()
    stack.callback(compilation_cache.reset_cache)
    _set_option(stack, "jax_compilation_cache_dir", folder)


@contextlib.contextmanager
def _keep_freed_memory() -> Iterator[None]:
    """Have glibc reuse large blocks.

    XLA's CPU runtime allocates its scratch space anew for each step. By default glibc returns such blocks to the
    system, and the next step pays a page fault for every 4 KiB of them.
    """
    with contextlib.ExitStack() as stack:
        libc = _glibc()
        if libc:
            stack.callback(libc.malloc_trim, 0)
            for option, value in _DEFAULTS.items():
                stack.callback(libc.mallopt, option, value)
            for option, value in _KEEP_FREED_MEMORY.items():
                libc.mallopt(option, value)
            # A queued step would allocate its block before the running one has freed its own.
            _set_option(stack, "jax_cpu_enable_async_dispatch", False)
        yield


def _set_option(stack: contextlib.ExitStack, name: str, value: Any) -> None:
    stack.callback(jax.config.update, name, jax.config.values[name])
    jax.config.update(name, value)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """Return glibc if we should tune its allocator: the steps run on the CPU, and the user has not tuned it."""
    is_set_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    is_wanted = not (is_set_by_user or may_use_accelerator())
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and is_wanted else None
