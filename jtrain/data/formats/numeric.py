"""CSV files of numbers, with or without a header, and with decimal points or decimal commas."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from jtrain.data.formats import tables, text
from jtrain.errors import BadInputError, InputError, nearest

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_SHORT_NUMBERS = re.compile(r"([-0-9.]{1,30}( |$))+")
"""Cells that are finite numbers if Python can read them. One match for a row is far quicker than one for each cell."""
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclasses.dataclass(frozen=True)
class NumericTable:
    """A table's rows as text, with the methods that turn their cells into numbers and class names.

    Example:
        >>> table = jtrain.data.NumericTable.of("mine", ["size", "kind"], {1: ["2.5", "cat"]})
        >>> table.numbers(table.rows[0].cells, [table.find_column("Size")]).tolist()
        [2.5]
    """

    file: str
    names: list[str]
    """The columns' names from the header, or else `1`, `2` and so on."""
    rows: list[tables.Row]
    delimiter: str
    has_header: bool = True

    @classmethod
    def of(cls, origin: str, names: list[str], rows: Mapping[int, Sequence[str]]) -> "NumericTable":
        """Make a table of rows by their numbers, as if it had been read from `origin`."""
        return cls(origin, names, [tables.Row(number, cells) for number, cells in rows.items()], ",")

    def find_column(self, name: str) -> int:
        """Return the position of a column, ignoring case and spacing in its name."""
        found = [index for index, own in enumerate(self.names) if tables.column_name(own) == tables.column_name(name)]
        if len(found) != 1:
            hint = "" if found else f" The nearest is {nearest(name, self.names)}."
            raise InputError(f"{self.file} has {len(found) or 'no'} columns named {name}.{hint}")
        return found[0]

    def find_columns(self, names: Sequence[str]) -> list[int]:
        """Return the positions of columns. A table with no header and just that many columns is taken in order."""
        if not self.has_header and len(self.names) == len(names) and set(names) != set(self.names):
            return list(range(len(names)))
        return [self.find_column(name) for name in names]

    def numbers(self, cells: Sequence[str], columns: Sequence[int]) -> Float[np.ndarray, " columns"]:
        """Return the numbers in these columns of a row, or raise `BadInputError`."""
        if len(cells) < len(self.names) or any(cells[len(self.names) :]):
            raise BadInputError(f"has {len(cells)} cells, where the first row has {len(self.names)}")
        chosen = [cells[column] for column in columns]
        if not self._has_decimal_commas and _SHORT_NUMBERS.fullmatch(" ".join(chosen)):
            with contextlib.suppress(ValueError):
                return np.array([*map(float, chosen)])
        values = [*map(self._number, chosen)]
        for column, value in zip(columns, values, strict=True):
            if math.isnan(value):
                raise BadInputError(f"has {cells[column]!r} in column {self.names[column]}, not a plain number")
        return np.array(values)

    def label(self, cells: Sequence[str], column: int) -> str:
        """Return the class name in one column of a row, or raise `BadInputError`. 1 and 1.0 are the same class."""
        if not (cell := text.normalise(cells[column])):
            raise BadInputError(f"has no {self.names[column]}")
        return cell if math.isnan(value := self._number(cell)) else f"{value:.15g}"

    def _number(self, cell: str) -> float:
        """Parse a cell. Return NaN if it is not a number, or is ambiguous, as `1,234` is among decimal points."""
        if not _NUMBER.fullmatch(cell) or ("." if self._has_decimal_commas else ",") in cell:
            return math.nan
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        return value if math.isfinite(value) else math.nan

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether commas in numbers are decimal: if semicolons separate the cells, or any cannot mark thousands."""
        with_commas = (cell for row in self.rows for cell in row.cells if "," in cell and _NUMBER.fullmatch(cell))
        return any(self.delimiter == ";" or not _THOUSANDS.fullmatch(cell) for cell in with_commas)


def read_numeric(file: str, header: bool | None) -> NumericTable:
    """Read a table. If `header` is None, the first full row is taken as a header when it has no numbers.

    Example:
        >>> jtrain.data.read_numeric("table.csv", header=None).names
        ['size', 'kind']
    """
    lines = text.read_lines(file)
    last = next((line for line in reversed(lines) if line.strip(",;\t ")), "")
    delimiter = next((delimiter for delimiter in "\t;" if delimiter in last), ",")
    rows = list(tables.read_rows(file, lines, delimiter, 0, quoted=True))
    numeric = next((row for row in rows if _has_number(row)), None)
    if numeric is None:
        raise InputError(f"{file} has no row of numbers, separated by commas, semicolons or tabs.")
    width = _width(numeric)
    # Shorter rows at the top are titles.
    first, *rest = itertools.dropwhile(lambda row: row != numeric and _width(row) < width, rows)
    if header is None and first == numeric and _may_be_header(first, rest):
        raise InputError(
            f"{file}:{first.number}: this row may be a header or data. Say which with --config.data.header."
        )
    if header is False or (header is None and first == numeric):
        names, body = [str(number) for number in range(1, width + 1)], [first, *rest]
    else:
        names = [text.normalise(name) for name in first.cells[: _width(first)]]
        body = [row for row in rest if first == numeric or row.cells != first.cells]  # Joined files repeat the header.
    if not body:
        raise InputError(f"{file} has no row below its header.")
    return NumericTable(file, names, body, delimiter, has_header=body[0] != first)


def _has_number(row: tables.Row) -> bool:
    return any(map(_NUMBER.fullmatch, row.cells))


def _width(row: tables.Row) -> int:
    return max(index for index, cell in enumerate(row.cells, 1) if cell)


def _may_be_header(first: tables.Row, rest: Sequence[tables.Row]) -> bool:
    """Tell whether a first row that has numbers may still be a header.

    pandas names columns 0, 1, 2, and a spectrum's columns are named by wavelength. The signs of such a header are
    counting from 0, or a word that no other row has.
    """
    words = {cell for cell in first.cells if cell and not _NUMBER.fullmatch(cell)}
    is_counting = first.cells[:3] == ("0", "1", "2")
    return len(rest) > 3 and (is_counting or bool(words.difference(*(row.cells for row in rest))))
