"""Lines in Parquet files, as Hugging Face stores a data set of images. pyarrow is imported only when one is read."""

import bisect
import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt64

from jtrain.data import cache
from jtrain.data.bad_rows import BadRow
from jtrain.data.formats.handles import ReopensInWorkers
from jtrain.data.image_loader import ImageLoader
from jtrain.errors import InputError
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.dataset import LineDataset
from jtrain.recipes.ocr.data.formats.listed import Entry, ListedLines, choose_column, wanted_columns
from jtrain.recipes.ocr.data.formats.records import RecordLines

_GROUPS_KEPT = 4


class ParquetRecords(ReopensInWorkers):
    """Files with a column of images and one of texts, as a `RecordStore`. A row group is read at a time."""

    handle = "_read_group"

    def __init__(self, files: Sequence[str], image_column: str, text_column: str) -> None:
        self._files, self._columns = files, [image_column, text_column]
        self._groups, sizes = list[tuple[str, int]](), []
        for file in files:
            with _opened(file) as opened:
                if missing := set(self._columns) - set(opened.schema_arrow.names):
                    raise InputError(f"{file} lacks the column {min(missing)}, which {files[0]} has.")
                self._groups += [(file, number) for number in range(opened.num_row_groups)]
                sizes += [opened.metadata.row_group(number).num_rows for number in range(opened.num_row_groups)]
        self._starts = [0, *itertools.accumulate(sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, rows: Sequence[int]) -> list[dict[str, bytes]]:
        records = []
        for row in rows:
            group = bisect.bisect_right(self._starts, row) - 1
            image, label = (column[row - self._starts[group]].as_py() for column in self._read_group(group).columns)
            image = image if isinstance(image, dict) else {"bytes": image}
            record = {"image": image.get("bytes") or b"", "text": label, "name": image.get("path")}
            records.append({name: x.encode() if isinstance(x, str) else x for name, x in record.items()})
        return records

    def stamps(self) -> UInt64[np.ndarray, " n"]:
        stamp = cache.digest(f"{self._columns} {[*map(cache.file_stamp, self._files)]}")
        return np.arange(len(self), dtype=np.uint64) + np.uint64(stamp)

    def load_index(self) -> dict[str, np.ndarray]:
        return {}

    @functools.cached_property
    def _read_group(self) -> Callable[[int], Any]:
        @functools.lru_cache(_GROUPS_KEPT)
        def read_group(group: int) -> Any:
            file, number = self._groups[group]
            with _opened(file) as opened:
                return opened.read_row_group(number, self._columns, use_threads=False).select(self._columns)

        return read_group


def read_parquet(origin: str, files: Sequence[str], data: OcrDataConfig, loader: ImageLoader) -> LineDataset:
    """The images' column has their bytes, or their paths, or Hugging Face's structure with either."""
    wanted = wanted_columns(data)
    with _opened(files[0]) as opened:
        fields = {field.name: str(field.type) for field in opened.schema_arrow}
        # A column of images is preferred to one with their former names.
        holds_images = [name for name, kind in fields.items() if "binary" in kind]
        is_clear = len(holds_images) == 1 and not data.path_column
        image = (
            holds_images[0] if is_clear else choose_column(files[0], [*fields], "path_column", wanted["path_column"])
        )
        label = choose_column(files[0], [*fields], "text_column", wanted["text_column"])
        if "string" not in fields[label] or "list" in fields[label]:
            raise InputError(f"{files[0]}: the column {label} holds {fields[label]}. Name texts in data.text_column.")
    store = ParquetRecords(files, image, label)
    if image in holds_images and any(record["image"] for record in store.read(range(min(len(store), 32)))):
        return RecordLines(store, origin, loader)
    entries, bad_rows, folder = [], [], data.root or os.path.dirname(files[0])
    finder = loader.rules.finder()
    for number, record in enumerate(store.read(range(len(store))), 1):
        if isinstance(path := record["name"] or record["image"], bytes) and path and record["text"] is not None:
            entries.append(Entry(number, finder.find(path.decode(), folder), record["text"].decode()))
        else:
            bad_rows.append(BadRow(origin, number, "it has no image, or no label"))
    return ListedLines(origin, entries, bad_rows, data.root, loader)


@contextlib.contextmanager
def _opened(file: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Given a name, pyarrow would also follow an address.
        with open(file, "rb") as stream:
            yield pyarrow.parquet.ParquetFile(stream)
    except (OSError, pyarrow.ArrowException) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"{file} cannot be read as Parquet ({cause}).") from None
