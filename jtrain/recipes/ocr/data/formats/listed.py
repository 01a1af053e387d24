"""Lines that each have an image file of their own, whatever the format that lists them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jtrain.data.bad_rows import BadRow
from jtrain.data.formats import tables
from jtrain.data.image_loader import ImageLoader
from jtrain.errors import InputError
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.dataset import LineDataset, clean_label

_TEXT_NAMES = ("text", "label", "transcription", "transcript", "words", "ground_truth", "gt", "caption")


class Entry(NamedTuple):
    """An image and its label."""

    line: int
    """The line of the listing, counting from 1, or 0 if its format has no lines."""
    path: str
    text: str


class ListedLines(LineDataset):
    """The entries that `file` lists. `bad_rows` are those that its reader has left out."""

    def __init__(
        self, file: str, entries: Sequence[Entry], bad_rows: Sequence[BadRow], root: str | None, loader: ImageLoader
    ) -> None:
        self.origin, self.crop = file, loader.crop
        self.line_numbers = np.array([entry.line for entry in entries], int)
        self.names, self.texts = [entry.path for entry in entries], [clean_label(entry.text) for entry in entries]
        self.scan, errors = loader.scan_files(self.names, f"{file} in {root}" if root else file)
        errors |= {row: "has a label of several lines" for row, label in enumerate(self.texts) if "\n" in label}
        self.bad_rows = [*bad_rows, *self.image_errors(errors)]


def wanted_columns(data: OcrDataConfig) -> dict[str, Sequence[str]]:
    """Return the names that the columns of paths and of labels may have, by the key that chooses each."""
    return {
        "path_column": (data.path_column,) if data.path_column else tables.PATH_NAMES,
        "text_column": (data.text_column,) if data.text_column else _TEXT_NAMES,
    }


def is_header(names: Sequence[str], data: OcrDataConfig) -> bool:
    """Tell whether these columns include one of images and one of labels."""
    return all(_matching_columns(names, wanted) for wanted in wanted_columns(data).values())


def choose_column(place: str, names: Sequence[str], key: str, wanted: Sequence[str]) -> str:
    """Return the one of `names` that is wanted, or raise an `InputError` that says how to choose with `data.KEY`."""
    found = _matching_columns(names, wanted)
    if len(found) > 1:
        raise InputError(f"{place}: it has the columns {' and '.join(found)}. Choose with --config.data.{key}.")
    if not found:
        listed = ", ".join(names)[:200]
        raise InputError(f"{place}: it has no column {wanted[0]}, only {listed}. Choose with --config.data.{key}.")
    return found[0]


def _matching_columns(names: Sequence[str], wanted: Sequence[str]) -> list[str]:
    keys = {tables.column_name(name) for name in wanted}
    found = [name for name in names if tables.column_name(name) in keys]
    if found or wanted != tables.PATH_NAMES:
        return found
    id_column = tables.find_id_column(names)
    return [id_column] if id_column else []
