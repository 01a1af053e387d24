"""The disk cache for results that jtrain can compute again: scans of data sets, features and demo data.

An entry that is missing or damaged is computed again, and a failure to write one only costs time.
"""

import contextlib
import hashlib
import io
import json
import logging
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from jaxtyping import UInt64
from tqdm import tqdm

from jtrain.data.pipeline.prefetch import prefetch
from jtrain.errors import BadInputError, warn_once

logger = logging.getLogger(__name__)

VERSION = 3
"""Raise this when any cached computation changes its result."""

_SCAN_CHUNK = 64
_MIN_SAVE_SECONDS = 5.0

Entry = dict[str, Any]
"""NumPy arrays and JSON values, by name."""


def cache_folder() -> Path:
    """Return the folder that `JTRAIN_CACHE` names, or else the user's cache folder."""
    return Path(os.environ.get("JTRAIN_CACHE") or platformdirs.user_cache_dir("jtrain"))


def cache_file(name: str, suffix: str) -> Path:
    """Return where the entry with this name is kept."""
    key = hashlib.sha256(os.fsencode(f"{VERSION} {name}")).hexdigest()[:32]
    return cache_folder() / "data" / key[:2] / f"{key}{suffix}"


def digest(content: bytes | str | np.ndarray) -> int:
    """Return 64 bits that identify the content. A CRC would not: a PNG holds its own CRCs, which cancel it out."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(data if isinstance(data, bytes) else data.tobytes()).digest()[:8])


def file_stamp(path: str) -> int:
    """Return 64 bits that change when the file does, without opening it. They are 0 for a missing file."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return digest(f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}")


def cached(name: str, compute: Callable[[], Entry], stamp: object = None) -> Entry:
    """Return the entry with this name, computing and storing it if needed.

    `name` must hold every setting that the result depends on. `stamp` describes the files that it is computed from:
    when the stamp changes, the entry is replaced.
    """
    entry = _read(name)
    if entry.pop("stamp", None) != str(stamp):
        _write(name, (entry := compute()) | {"stamp": str(stamp)})
    return entry


def scan(
    name: str,
    origin: str,
    columns: Sequence[np.ndarray],
    measure: Callable[[int], Sequence[Any]],
    stamps: UInt64[np.ndarray, " n"] | None = None,
    workers: int | None = 0,
) -> dict[int, str]:
    """Fill each row of `columns` with `measure(row)`, and return the causes of the rows that raise `BadInputError`.

    With `stamps`, one for each row's file, the results are cached under `name`, and only new or changed rows are
    measured. They are saved every few seconds, so an interrupted scan goes on where it stopped. `origin` names the data
    in the progress message. `workers` is the key `data.workers`: `measure` may run in another process.
    """
    is_known = np.zeros(len(columns[0]), bool)
    if stamps is not None and (entry := _read(name)):
        is_known = np.isin(stamps, entry["stamps"])
        positions = np.searchsorted(entry["stamps"], stamps[is_known])
        for number, column in enumerate(columns):
            column[is_known] = entry[str(number)][positions]
    if not len(todo := np.flatnonzero(~is_known)):
        return {}
    logger.info("Checking %s inputs of %s; the result is cached.", f"{len(todo):,}", origin)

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
            _write(name, {"stamps": stamps[known]} | {str(number): x[known] for number, x in enumerate(columns)})
        return time.monotonic() + max(_MIN_SAVE_SECONDS, 20 * (time.monotonic() - began))

    errors, next_save = {}, time.monotonic() + _MIN_SAVE_SECONDS
    with contextlib.ExitStack() as stack:
        stack.callback(save)
        progress = stack.enter_context(tqdm(total=len(todo), leave=False, disable=None, delay=1))
        for results in stack.enter_context(prefetch(measure_chunk, range(-(-len(todo) // _SCAN_CHUNK)), workers)):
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


def write_file(file: Path, content: bytes) -> bool:
    """Replace a file of the cache atomically, since another process may be reading it. Return whether it worked."""
    partial = file.with_suffix(f".{uuid.uuid4().hex}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)
    except OSError as error:
        warn_unwritable(error)
        return False
    return True


def warn_unwritable(error: OSError) -> None:
    warn_once(f"Cannot write in {cache_folder()} ({error.strerror}). Set JTRAIN_CACHE to a writable folder.")


def _read(name: str) -> Entry:
    try:
        with np.load(cache_file(name, ".npz")) as stored:
            arrays = dict(stored)
        return json.loads(arrays.pop("json").tobytes()) | arrays
    except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
        return {}


def _write(name: str, entry: Mapping[str, Any]) -> None:
    arrays = {field: value for field, value in entry.items() if isinstance(value, np.ndarray)}
    rest = json.dumps({field: value for field, value in entry.items() if field not in arrays})
    np.savez(buffer := io.BytesIO(), allow_pickle=False, json=np.frombuffer(rest.encode(), np.uint8), **arrays)
    write_file(cache_file(name, ".npz"), buffer.getvalue())
