"""The disk cache for results that jtrain can compute again: scans of data sets, features and demo data.

An entry that is missing or damaged is computed again, and a failure to write one only costs time.
`cache_space.py` keeps the cache private and within its limit.
"""

import contextlib
import hashlib
import io
import json
import logging
import math
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt64
from tqdm import tqdm

from jtrain.data import cache_space
from jtrain.data.pipeline.prefetch import on_all_cores
from jtrain.errors import BadInputError, warn_once

logger = logging.getLogger(__name__)

VERSION = 4
"""Raise this when any cached computation changes its result."""

_SUFFIX = ".entry"
_SCAN_CHUNK = 64
_MIN_SAVE_SECONDS = 5.0

Entry = dict[str, Any]
"""NumPy arrays and JSON values, by name."""


def cache_folder() -> Path:
    """Return the cache's folder, which only this user can open. Create it if needed, or raise `OSError`."""
    return cache_space.open_root(cache_space.named_folder())


def cache_key(name: str) -> str:
    """Return the name on the disk of what is cached under `name`. It is the same in every locale."""
    return hashlib.sha256(f"{VERSION} {name}".encode(errors="backslashreplace")).hexdigest()[:32]


def cache_file(name: str, suffix: str) -> Path:
    """Return where the entry with this name is kept, or raise `OSError`."""
    key = cache_key(name)
    return cache_folder() / "data" / key[:2] / f"{key}{suffix}"


def digest(content: bytes | str | np.ndarray) -> int:
    """Return 64 bits that identify the content. A CRC would not: a PNG holds its own CRCs, which cancel it out.

    Example:
        >>> jtrain.data.digest("a") == jtrain.data.digest(b"a")
        True
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(data if isinstance(data, bytes) else data.tobytes()).digest()[:8])


def file_stamp(path: str) -> int:
    """Return 64 bits that change when the file does, without opening it. They are 0 for a missing file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):  # A name may hold a NUL, or a letter that the locale cannot encode.
        return 0
    return digest(f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")


def cached(name: str, compute: Callable[[], Entry], stamp: object = None, limit_gb: float = math.inf) -> Entry:
    """Return the entry with this name, computing and storing it if needed.

    `name` must hold every setting that the result depends on. `stamp` describes the files that it is computed from:
    when the stamp changes, the entry is replaced. `limit_gb` is the key `data.cache_gb`. Leave it out only for a small
    entry that holds nothing of a user's data.
    """
    entry = _read(name)
    if entry.pop("stamp", None) != str(stamp):
        entry = compute()
        _write(name, entry | {"stamp": str(stamp)}, limit_gb)
    return entry


def scan(
    name: str,
    origin: str,
    columns: Sequence[np.ndarray],
    measure: Callable[[int], Sequence[Any]],
    stamps: UInt64[np.ndarray, " n"] | None = None,
    workers: int | None = 0,
    limit_gb: float = 0,
) -> dict[int, str]:
    """Fill each row of `columns` with `measure(row)`, and return the causes of the rows that raise `BadInputError`.

    With `stamps`, one for each row's file, the results are cached under `name`, and only new or changed rows are
    measured. They are saved every few seconds, so an interrupted scan goes on where it stopped. `origin` names the data
    in the progress message. `workers` is the key `data.workers`: `measure` may run in another process. `limit_gb` is
    the key `data.cache_gb`.
    """
    is_known = np.zeros(len(columns[0]), bool)
    if stamps is not None and (entry := _read(name)):
        is_known = np.isin(stamps, entry["stamps"])
        positions = np.searchsorted(entry["stamps"], stamps[is_known])
        for number, column in enumerate(columns):
            column[is_known] = entry[str(number)][positions]
    if not len(todo := np.flatnonzero(~is_known)):
        return {}
    is_cached = stamps is not None and limit_gb > 0
    logger.info("Checking %s inputs of %s%s.", f"{len(todo):,}", origin, "; the result is cached" if is_cached else "")

    def measure_chunk(start: int) -> dict[int, Sequence[Any] | str]:
        results: dict[int, Sequence[Any] | str] = {}
        for row in todo[start * _SCAN_CHUNK :][:_SCAN_CHUNK].tolist():
            try:
                results[row] = measure(row)
            except BadInputError as error:
                results[row] = str(error)
        return results

    def save() -> float:
        """Store the rows that are known so far, and return when to do so again."""
        began = time.monotonic()
        if stamps is not None and is_known[todo].any():
            known = np.flatnonzero(is_known)
            known = known[stamps[known].argsort()]
            measured = {str(number): column[known] for number, column in enumerate(columns)}
            _write(name, {"stamps": stamps[known]} | measured, limit_gb)
        return time.monotonic() + max(_MIN_SAVE_SECONDS, 20 * (time.monotonic() - began))

    errors, next_save = {}, time.monotonic() + _MIN_SAVE_SECONDS
    with contextlib.ExitStack() as stack:
        stack.callback(save)
        progress = stack.enter_context(tqdm(total=len(todo), leave=False, disable=None, delay=1))
        chunks = on_all_cores(measure_chunk, math.ceil(len(todo) / _SCAN_CHUNK), workers)
        for results in stack.enter_context(contextlib.closing(chunks)):
            for row, result in results.items():
                if isinstance(result, str):
                    errors[row] = result
                    continue
                for column, value in zip(columns, result, strict=True):
                    column[row] = value
                is_known[row] = True
            progress.update(len(results))
            if time.monotonic() > next_save:
                next_save = save()
    return errors


def warn_unwritable(error: OSError) -> None:
    folder = cache_space.named_folder()
    warn_once(f"Cannot write in {folder} ({error.strerror}). Set JTRAIN_CACHE to a writable folder.")


def _read(name: str) -> Entry:
    try:
        file = cache_file(name, _SUFFIX)
        with np.load(file) as stored:
            arrays = dict(stored)
        cache_space.mark_used(file)
        return json.loads(arrays.pop("json").tobytes()) | arrays
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return {}


def _write(name: str, entry: Mapping[str, Any], limit_gb: float) -> None:
    """Store an entry if it fits. It may push out images that are in use, since it saves more time for its size."""
    if not limit_gb:
        return
    arrays = {field: value for field, value in entry.items() if isinstance(value, np.ndarray)}
    rest = json.dumps({field: value for field, value in entry.items() if field not in arrays})
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, json=np.frombuffer(rest.encode(), np.uint8), **arrays)
    content = buffer.getvalue()
    try:
        # Counting the cache anew for each of a thousand fonts would take longer than measuring them.
        if limit_gb == math.inf or cache_space.make_room(cache_folder(), len(content), limit_gb) >= len(content):
            _replace(cache_file(name, _SUFFIX), content)
        else:
            warn_once("The cache is too small for a scan or its labels, so each start repeats it. Raise data.cache_gb.")
    except OSError as error:
        warn_unwritable(error)


def _replace(file: Path, content: bytes) -> None:
    """Write a file atomically, since another process may be reading it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
