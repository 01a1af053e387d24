"""Lines in a TFDS or LMDB data set, whose records have `image`, `text` and optionally `name`."""

import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import lmdb
import numpy as np

from jtrain.data import cache
from jtrain.data.formats.handles import ReopensInWorkers
from jtrain.data.formats.records import Record, TfdsSplit
from jtrain.data.image_loader import ImageLoader, ImageScan
from jtrain.data.splits import Split
from jtrain.errors import InputError
from jtrain.recipes.ocr.data.dataset import LineDataset, clean_label

LMDB_FILE = "data.mdb"
_LMDB_KEYS = {"image": b"image-", "text": b"label-", "name": b"path-"}

# A process may have an environment open only once, and the training and validation data may be the same.
_open_environments: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class LmdbRecords(ReopensInWorkers):
    """A VietOCR LMDB data set, read by index like a `TfdsSplit`. Nothing is locked or written.

    Records are listed from their keys, because VietOCR's `num-samples` is one too low and other tools count from 1.
    """

    handle = "_environment"

    def __init__(self, folder: str) -> None:
        self._folder, self._file = folder, os.path.realpath(os.path.join(folder, LMDB_FILE))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, bytes]:
        try:
            with self._environment.begin() as transaction:
                found = {
                    field: transaction.get(key + b"%09d" % self._numbers[index]) for field, key in _LMDB_KEYS.items()
                }
        except lmdb.Error as error:
            raise self._damaged(error) from None
        return {"image": b""} | {field: value for field, value in found.items() if value is not None}

    def stamp(self) -> int:
        """Return a number that changes when the file does."""
        return cache.file_stamp(self._file)

    @functools.cached_property
    def _numbers(self) -> list[int]:
        prefix, numbers = _LMDB_KEYS["text"], []
        try:
            with self._environment.begin() as transaction, transaction.cursor() as cursor:
                for key in cursor.iternext(values=False) if cursor.set_range(prefix) else ():
                    if not key.startswith(prefix):
                        break
                    numbers.append(int(key.removeprefix(prefix)))
        except (lmdb.Error, ValueError) as error:
            raise self._damaged(error) from None
        if not numbers:
            raise InputError(f"{self._folder} has no keys like label-000000001, so it is not a data set of text lines.")
        return numbers

    @functools.cached_property
    def _environment(self) -> Any:
        if (environment := _open_environments.get(self._file)) is not None:
            return environment
        try:
            # VietOCR asks for a map of 1 TiB. A smaller request is raised to what the data needs.
            environment = lmdb.open(self._file, map_size=1, subdir=False, readonly=True, lock=False, readahead=False)
        except lmdb.Error as error:
            raise self._damaged(error) from None
        # Reading a mapped page past the file's end would kill the process.
        if (environment.info()["last_pgno"] + 1) * environment.stat()["psize"] > os.path.getsize(self._file):
            environment.close()
            raise self._damaged("the file is cut short")
        _open_environments[self._file] = environment
        return environment

    def _damaged(self, cause: object) -> InputError:
        return InputError(
            f"{self._folder} cannot be read as LMDB ({cause}). Copy it again, or use its annotation file."
        )


class RecordLines(LineDataset):
    """The lines of a record store. Their labels and scan are cached, so a later run starts without reading any."""

    def __init__(self, store: TfdsSplit | LmdbRecords, origin: str, loader: ImageLoader) -> None:
        self._store, self.origin, self.crop = store, origin, loader.crop
        entry = cache.cached(f"line records {self.crop.name} {origin}", lambda: self._read_all(loader), store.stamp())
        self.names, self.texts = entry["names"], entry["texts"]
        self.scan = ImageScan._make(entry[field] for field in ImageScan._fields)
        self.bad_rows = self.image_errors(dict(entry["errors"]))

    def content(self, row: int) -> bytes:
        return self._store[row]["image"]

    def _read_all(self, loader: ImageLoader) -> cache.Entry:
        names, texts, label_errors = [], [], {}
        for row in range(len(self._store)):
            record = self._store[row]
            if not all(isinstance(record.get(name), bytes) for name in ("image", "text")):
                found = ", ".join(sorted(record))
                raise InputError(f"{self.origin} needs the features image and text; it has {found}.")
            try:
                texts.append(clean_label(record["text"].decode()))
            except UnicodeDecodeError:
                texts.append("")
                label_errors[row] = "has a label that is not UTF-8"
            names.append(record.get("name", b"the image").decode(errors="replace"))
        stamps = np.arange(len(texts), dtype=np.uint64) ^ np.uint64(cache.digest(str(self._store.stamp())))
        scan, errors = loader.scan(len(texts), self.content, self.origin, stamps)
        return scan._asdict() | {"names": names, "texts": texts, "errors": list((label_errors | errors).items())}


def as_records(split: Split[LineDataset]) -> Iterator[Record]:
    """Yield the records for `jtrain pack`. Images keep their files' bytes, so the same lines are held out."""
    lines = split.dataset
    for row in split.rows.tolist():
        yield {"image": lines.content(row), "text": lines.texts[row], "name": os.path.basename(lines.names[row])}
