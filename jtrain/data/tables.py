"""CSV and TSV files with a header, as spreadsheets and scripts write them."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jtrain.data import text
from jtrain.errors import InputError

_DELIMITERS = "\t,;"
_MOST_ROWS_ABOVE_HEADER = 10


class Row(NamedTuple):
    number: int
    """The line that it starts on, from 1."""
    cells: list[str]


class Header(NamedTuple):
    number: int
    delimiter: str
    names: list[str]
    """As `column_name` gives them."""


def column_name(written: str) -> str:
    """Remove the ways in which one name is typed: `File Name`, `file_name` and `filename` are the same."""
    return re.sub(r"[\s_\-\ufeff]", "", text.normalise(written)).casefold()


def find_header(lines: Sequence[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """Return the first row, past any title, if its names satisfy `is_header` under some delimiter."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " "))
    for number, line in itertools.islice(filled, _MOST_ROWS_ABOVE_HEADER):
        for delimiter in _DELIMITERS:
            names = [column_name(text.unquote(cell.strip())) for cell in line.split(delimiter)]
            if is_header(names):
                return Header(number, delimiter, names)
        if "\t" in line.strip():
            return None  # A row of data, not a title.
    return None


def read_rows(file: str, lines: Sequence[str], delimiter: str, after: int, quoted: bool | None) -> Iterator[Row]:
    """Yield the rows below line `after` that are not blank, with their cells stripped.

    Scripts write tab-separated text with no quoting at all, so there `quoted` says whether quotes are wrapping.
    """
    # Joining files leaves their byte-order marks at the starts of rows.
    body = (line.removeprefix("\ufeff") for line in itertools.islice(lines, after, None))
    if delimiter == "\t":
        quoted = text.uses_spreadsheet_quotes(file, lines) if quoted is None else quoted
        for number, line in enumerate(body, after + 1):
            cells = [text.unquote(cell.strip()).strip() if quoted else cell.strip() for cell in line.split("\t")]
            if any(cells):
                yield Row(number, cells)
        return
    reader = csv.reader(
        (line.rstrip() + "\n" for line in body), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = after + 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield Row(number, cells)
            number = after + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{file}:{number}: this row is not valid CSV ({error}). "
            "Wrap a cell that holds quotes in quotes, and write each of its own twice."
        ) from None
