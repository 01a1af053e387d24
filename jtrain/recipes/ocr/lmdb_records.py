"""VietOCR's LMDB data sets, read as they lie: nothing is locked or written."""

import functools
import os
import weakref
from typing import Any

import lmdb

from jtrain.data.handles import Reopens
from jtrain.errors import InputError

DATA_FILE = "data.mdb"
_FIELDS = {"image": b"image-", "text": b"label-", "name": b"path-"}

# A process may have an environment open only once, and the training and validation data may be the same.
_open_environments: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class LmdbRecords(Reopens):
    """The records are found by their keys, since VietOCR's `num-samples` is one too low. Others count from 1."""

    handle = "_environment"

    def __init__(self, folder: str) -> None:
        self._folder, self._file = folder, os.path.realpath(os.path.join(folder, DATA_FILE))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, bytes]:
        try:
            with self._environment.begin() as transaction:
                found = {field: transaction.get(key + b"%09d" % self._numbers[index]) for field, key in _FIELDS.items()}
        except lmdb.Error as error:
            raise self._damaged(error) from None
        return {"image": b""} | {field: value for field, value in found.items() if value is not None}

    def stamp(self) -> str:
        status = os.stat(self._file)
        return repr([self._file, status.st_size, status.st_ctime_ns])

    @functools.cached_property
    def _numbers(self) -> list[int]:
        prefix, numbers = _FIELDS["text"], []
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
