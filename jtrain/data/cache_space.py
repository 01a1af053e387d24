"""The cache's place on the disk: a folder that only its user can open, and one limit for all the data in it.

`JTRAIN_CACHE` may name a folder that holds other things too, so only files that are named as jtrain names its own are
ever counted or deleted.
"""

import contextlib
import errno
import fcntl
import functools
import math
import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

import platformdirs

_HEX = "[0-9a-f]"
_KEY, _PREFIX = _HEX * 32, _HEX * 2
_COUNTED = (f"data/{_PREFIX}/{_KEY}.*", f"images/{_KEY}/{_KEY}.pixels")
# Earlier releases left these files, which may hold users' data and which nothing reads or counts.
_OBSOLETE = (
    f"data/{_PREFIX}/{_KEY}.npz",
    f"scans/{_KEY}.npz",
    f"log-mels/{_PREFIX}/{_HEX * 16}.npy",
    f"features/{_KEY}.h5*",
    f"compiled/jtrain-{_KEY}{_KEY}-cache",
    "bad-rows.txt",
)
_CONTENTS = {
    "compiled",
    "data",
    "images",
    "scans",
    "log-mels",
    "features",
    "bad-rows.txt",
    "debian",
    "peers",
    "benchmarks",
}
"""All that any release keeps at the top of the cache."""


class _File(NamedTuple):
    last_used: float
    size: int
    path: Path


def named_folder() -> Path:
    """Return the folder that `JTRAIN_CACHE` names, or else the user's cache folder."""
    return Path(os.environ.get("JTRAIN_CACHE") or platformdirs.user_cache_dir("jtrain")).expanduser().absolute()


def open_root(named: Path) -> Path:
    """Return the cache's root, which only this user can open, or raise `OSError`.

    That is `named` itself, unless closing it could lock others out of their files, as with /tmp. Then it is a folder
    inside, so that users who name the same place each get a cache of their own.
    """
    named.mkdir(mode=0o700, parents=True, exist_ok=True)
    root = named
    if not is_private(named) and not _is_only_a_cache(named):
        root = named / f"jtrain-{os.geteuid()}"
        root.mkdir(mode=0o700, exist_ok=True)
        if root.is_symlink() or root.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, f"{root.name} there is not a folder of your own")
    if not is_private(root):
        root.chmod(0o700)
    if not is_private(root):
        raise PermissionError(errno.EACCES, "its file system cannot keep other users out")
    _delete_obsolete(root)
    return root


def is_private(folder: Path) -> bool:
    """Return whether the folder is this user's, and closed to all others."""
    status = folder.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def make_room(root: Path, needed: int, limit_gb: float, share: float = 1, spare_since: float = math.inf) -> int:
    """Delete the least recently used files until `needed` bytes fit, and return the room, which may still be less.

    Args:
        root: What `open_root` has returned.
        needed: The bytes to be written.
        limit_gb: The key `data.cache_gb`.
        share: The part of the limit that the cache may then fill.
        spare_since: Files that were used since this time stay.
    """
    files = sorted(_list_files(root))
    used = sum(file.size for file in files)
    # Checkpoints may need the same disk, so the cache takes at most half of what it could.
    limit = int(share * min(limit_gb * 1e9, (shutil.disk_usage(root).free + used) / 2))
    if needed > limit:
        return limit - used
    for file in files:
        if used + needed <= limit or file.last_used >= spare_since:
            break
        if not _is_locked(file.path):
            _index_of(file.path).unlink(missing_ok=True)
            file.path.unlink(missing_ok=True)
            used -= file.size
    return limit - used


def mark_used(file: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(file)


def _is_only_a_cache(folder: Path) -> bool:
    status = folder.stat()
    is_shared = status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX
    return not is_shared and set(os.listdir(folder)) <= _CONTENTS


@functools.cache
def _delete_obsolete(root: Path) -> None:
    for pattern in _OBSOLETE:
        for file in root.glob(pattern):
            with contextlib.suppress(OSError):
                file.unlink()


def _list_files(root: Path) -> list[_File]:
    """List all that counts towards the limit. The size of a segment of images includes its index."""
    files = []
    for pattern in _COUNTED:
        for path in root.glob(pattern):
            # Another process may be deleting too.
            with contextlib.suppress(FileNotFoundError):
                status, index = path.stat(), _index_of(path)
                index_size = index.stat().st_size if index.exists() else 0
                files.append(_File(status.st_mtime, status.st_size + index_size, path))
    return files


def _index_of(file: Path) -> Path:
    return file.with_suffix(".index")


def _is_locked(file: Path) -> bool:
    """HDF5 locks a file that it has open. Such a file must stay, because a run's workers open it again by its name."""
    try:
        with file.open("r+b") as opened:
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
