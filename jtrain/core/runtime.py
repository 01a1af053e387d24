"""Process-wide settings, made before JAX first touches a device."""

import ctypes
import functools
import os
import platform

import jax
from ml_collections import ConfigDict

from jtrain.core import hosts
from jtrain.data.cache import cache_folder
from jtrain.runs.console import show_messages

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def start(config: ConfigDict) -> None:
    keep_freed_memory()
    _cache_compilations()
    hosts.connect(config.hosts)
    show_messages(everything=hosts.is_first())


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, unless the user has tuned it.

    XLA's CPU runtime allocates its scratch space anew for each step. By default glibc hands such blocks back to
    the system, and the next step pays a page fault for every 4 KiB of them.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        # Arenas other than the main one are capped at 64 MiB, and map anything larger afresh.
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            libc.mallopt(option, value)


def _cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", os.fspath(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
