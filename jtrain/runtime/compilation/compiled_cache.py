"""Keeping the folder of JAX's compiled programs private, sound and small.

JAX does not write its entries atomically, and never replaces one. Its own size limit needs a companion file for each
entry, and fails on a folder that was filled without the limit.
"""

import contextlib
import errno
import os
import re
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jtrain.data import cache, cache_space

MAX_BYTES = 2_000_000_000

_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


def open_folder() -> Path:
    """Return the cache's folder for programs, which nobody else can have written to, or raise `OSError`."""
    folder = cache.cache_folder() / "compiled"
    folder.mkdir(mode=0o700, exist_ok=True)
    if cache_space.is_private(folder):
        return folder
    if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
        raise PermissionError(errno.EACCES, f"{folder.name} there is open to other users")
    # Programs are machine code. Earlier releases left the folder open, so those in it may be anybody's.
    for file in folder.glob("*-cache"):
        file.unlink(missing_ok=True)
    folder.chmod(0o700)
    return folder


def others_can_write(folder: Path) -> bool:
    """Return whether a user other than this one and root could put programs in a folder."""
    if not folder.exists() or any(map(cache_space.is_private, folder.resolve().parents)):
        return False
    status = folder.stat()
    return status.st_uid not in (0, os.geteuid()) or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def trim(folder: Path) -> None:
    """Delete the least recently used files past `MAX_BYTES`. On a GPU, these include the choices of tuned kernels."""
    # Another process may be trimming too, or the folder may be read-only.
    with contextlib.suppress(OSError):
        files = [*folder.glob("*-cache"), *folder.glob("xla_gpu_*/**/*")]
        entries = {file: file.stat() for file in files if file.is_file()}
        last_used = {file: max(status.st_atime, status.st_mtime) for file, status in entries.items()}
        room = MAX_BYTES
        for file in sorted(entries, key=last_used.__getitem__, reverse=True):
            if entries[file].st_size <= room:
                room -= entries[file].st_size
            else:
                file.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_damaged(folder: Path) -> Iterator[None]:
    """When JAX warns that it cannot read a program, delete those of that name, so that it writes the program anew."""
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *details: Any) -> None:
        unreadable = _UNREADABLE.match(str(message))
        if not unreadable:
            show(message, *details)
            return
        with contextlib.suppress(OSError):
            for file in folder.iterdir():
                if file.name.startswith(f"{unreadable[1]}-"):
                    file.unlink(missing_ok=True)

    warnings.showwarning = delete_or_show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
