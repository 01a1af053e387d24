"""Where jtrain keeps what it can make again: compiled programs, features and scans of data."""

import hashlib
import io
import logging
import os
import uuid
import zipfile
from pathlib import Path

import numpy as np
import platformdirs

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("JTRAIN_CACHE") or platformdirs.user_cache_dir("jtrain"))


def file_stamp(path: str) -> int:
    """Return 64 bits that change when the file does, without opening it. They are 0 for a missing one."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    identity = os.fsencode(f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())


def read_scan(key: str) -> dict[str, np.ndarray] | None:
    """Return the arrays last stored under `key`, if they can be read."""
    try:
        with np.load(_scan_file(key)) as arrays:
            return dict(arrays)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return None


def write_scan(key: str, arrays: dict[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    write_cached(_scan_file(key), buffer.getvalue())


def write_cached(file: Path, content: bytes) -> bool:
    """Write a file that another process may be reading. A cache that cannot be written only costs time."""
    partial = file.with_suffix(f".{uuid.uuid4().hex}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)
    except OSError as error:
        logger.warning("Cannot write %s (%s). Set JTRAIN_CACHE to a writable folder.", file, error.strerror)
        return False
    return True


def _scan_file(key: str) -> Path:
    return cache_folder() / "scans" / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.npz"
