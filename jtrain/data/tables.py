"""CSV and TSV files with a header, as spreadsheets and scripts write them."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jtrain.data import text
from jtrain.data.problems import Problem
from jtrain.errors import InputError

PATH_NAMES = ("path", "image", "img", "file", "filename", "filepath", "imagepath", "imgpath", "imagename")
"""The usual names of a column of image files."""

_DELIMITERS = "\t,;"
_MOST_ROWS_ABOVE_HEADER = 10
_LONGEST_HEADER = 100_000


class Row(NamedTuple):
    number: int
    """The line that it starts on, from 1."""
    cells: list[str]


class Header(NamedTuple):
    number: int
    delimiter: str
    names: list[str]
    """As `column_name` gives them."""
    written: Sequence[str] = ()


def column_name(written: str) -> str:
    """Remove the ways in which one name is typed: `File Name`, `file_name` and `filename` are the same."""
    return re.sub(r"[\s_\-\ufeff]", "", text.normalise(written)).casefold()


def find_header(lines: Sequence[str], is_header: Callable[[list[str]], bool]) -> Header | None:
    """Return the first row, past any title, if its names satisfy `is_header` under some delimiter."""
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(_DELIMITERS + " "))
    for number, line in itertools.islice(filled, _MOST_ROWS_ABOVE_HEADER):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True))
            written = [" ".join(text.normalise(cell).split()) for cell in cells]
            if is_header(names := [*map(column_name, written)]):
                return Header(number, delimiter, names, written)
        if "\t" in line.strip():
            return None  # A row of data, not a title.
    return None


def read_body(
    file: str, lines: Sequence[str], header: Header, quoted: bool | None, problems: list[Problem]
) -> Iterator[Row]:
    """Yield the rows that have the header's columns, and add the others to `problems`."""
    read = functools.partial(read_rows, file, lines, header.delimiter, header.number, quoted)
    named = max(index for index, name in enumerate(header.names, 1) if name)
    # An unquoted comma in a text shows only in the count of cells, so even blank ones must not come and go.
    is_ragged = header.delimiter != "\t" and len({len(row.cells) for row in read()}) > 1
    for row in read():
        count = len(row.cells)
        if header.number and column_name(row.cells[0]) == header.names[0] and _repeats(row, header):
            continue  # Joined files repeat the header.
        if count < named and header.number:
            cause = f"{header.delimiter.join(row.cells)[:80]!r} has {count} of the header's {named} columns"
        elif count < named:
            cause = f"no tab after the {header.names[0]} in {row.cells[0][:80]!r}"
        elif any(row.cells[named:]) or (is_ragged and count > len(header.names)):
            cause = f"more than {named} columns; wrap a cell that holds {header.delimiter!r} in quotes"
            cause += ", and pass --config.data.quoted=True" * (header.delimiter == "\t" and not quoted)
        else:
            yield row
            continue
        problems.append(Problem(file, row.number, cause))


def _repeats(row: Row, header: Header) -> bool:
    return [*map(column_name, row.cells)] == header.names


def read_rows(file: str, lines: Sequence[str], delimiter: str, after: int, quoted: bool | None) -> Iterator[Row]:
    """Yield the rows below line `after` that are not blank, with their cells stripped.

    Scripts write tab-separated text with no quoting at all, so there `quoted` says whether quotes are wrapping.
    """
    # Joining files leaves their byte-order marks at the starts of rows.
    body = (line.removeprefix("\ufeff") for line in itertools.islice(lines, after, None))
    if delimiter == "\t" and not quoted:
        quoted = quoted is None and text.uses_spreadsheet_quotes(file, lines)
        for number, line in enumerate(body, after + 1):
            cells = [text.unquote(cell.strip()).strip() if quoted else cell.strip() for cell in line.split("\t")]
            if any(cells):
                yield Row(number, cells)
        return
    reader = csv.reader(
        (line.rstrip(" ") + "\n" for line in body), delimiter=delimiter, skipinitialspace=True, strict=True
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
