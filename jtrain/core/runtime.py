"""Process-wide settings, made before JAX first touches a device."""

import ctypes
import functools
import importlib.util
import os
import platform

import jax
from ml_collections import ConfigDict

from jtrain.core import hosts
from jtrain.data.cache import cache_folder
from jtrain.runs.console import show_messages

# From glibc's malloc.h.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = 1, -1, -4, -8
_NEVER = -1


def start(config: ConfigDict) -> None:
    _keep_freed_memory()
    _cache_compilations()
    hosts.connect(config.hosts)
    show_messages(everything=hosts.is_first())


def release_freed_memory() -> None:
    """Hand back what compiling or evaluating has left idle, which the steps would otherwise keep for good."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks.

    XLA's CPU runtime allocates its scratch space anew for each step. By default glibc hands such blocks back to
    the system, and the next step pays a page fault for every 4 KiB of them.
    """
    if libc := _glibc():
        # Arenas other than the main one are capped at 64 MiB, and map anything larger afresh.
        # Fast bins keep the scraps cut off to align a block from merging back, which leaves it too small to reuse.
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, _NEVER), (_M_MXFAST, 0)):
            libc.mallopt(option, value)
        # A queued step would allocate its block before the running one has freed its own.
        jax.config.update("jax_cpu_enable_async_dispatch", False)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """Return glibc if its allocator is ours to tune: the steps run on the CPU, and the user has not tuned it."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not (is_tuned or has_accelerator) else None


def _cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
