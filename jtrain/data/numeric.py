"""Tables of numbers, with or without a header."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Float

from jtrain.data import tables, text
from jtrain.data.problems import Problem, report_problems
from jtrain.errors import InputError, nearest

_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclasses.dataclass(frozen=True)
class NumericTable:
    file: str
    names: list[str]
    """From the header, or else `1`, `2` and so on."""
    lines: list[int]
    rows: list[list[str]]
    delimiter: str
    has_header: bool = True

    def only(self, kept: Bool[np.ndarray, " n"]) -> "NumericTable":
        lines, rows = list(itertools.compress(self.lines, kept)), list(itertools.compress(self.rows, kept))
        return dataclasses.replace(self, lines=lines, rows=rows)

    def name(self, typed: str) -> str:
        """Return a column's name as the header has it."""
        found = [name for name in self.names if tables.column_name(name) == tables.column_name(typed)]
        if len(found) != 1:
            hint = f". The nearest is {nearest(typed, self.names)}" * (not found)
            raise InputError(f"{self.file} has {len(found) or 'no'} columns named {typed}{hint}.")
        return found[0]

    def numbers(self, names: Sequence[str]) -> Float[np.ndarray, "n columns"]:
        rows = list(self.each_row(names))
        self._refuse([(line, row) for line, row in zip(self.lines, rows, strict=True) if isinstance(row, str)])
        return np.array(rows)

    def each_row(self, names: Sequence[str]) -> Iterator[Float[np.ndarray, " columns"] | str]:
        """Yield each row's numbers, or what is wrong with it."""
        columns = self._columns(names)
        for row in self.rows:
            if len(row) < len(self.names) or any(row[len(self.names) :]):
                yield f"has {len(row)} cells, where the first row has {len(self.names)}"
                continue
            values = np.array([self._number(row[column]) for column in columns])
            bad = next((column for column, value in zip(columns, values, strict=True) if math.isnan(value)), None)
            yield values if bad is None else f"has {row[bad]!r} in column {self.names[bad]}, not a plain number"

    def labels(self, name: str) -> list[str]:
        """Return a column of class names, in which 1 and 1.0 are the same."""
        column = self.names.index(self.name(name)) if self.has_header or name.isdecimal() else len(self.names) - 1
        cells = [text.normalise(row[column]) if column < len(row) else "" for row in self.rows]
        self._refuse([(line, f"has no {name}") for line, cell in zip(self.lines, cells, strict=True) if not cell])
        return [cell if math.isnan(value := self._number(cell)) else f"{value:.15g}" for cell in cells]

    def _columns(self, names: Sequence[str]) -> list[int]:
        if not self.has_header and len(self.names) == len(names) and set(names) != set(self.names):
            return list(range(len(names)))
        return [self.names.index(self.name(name)) for name in names]

    def _number(self, cell: str) -> float:
        """Return NaN for what is not a number, or could be either of two."""
        if not _NUMBER.fullmatch(cell) or ("." if self._has_decimal_commas else ",") in cell:
            return math.nan
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        return value if math.isfinite(value) else math.nan

    @functools.cached_property
    def _has_decimal_commas(self) -> bool:
        """Semicolons between cells say so, and so does any comma that cannot be marking thousands."""
        with_commas = (cell for row in self.rows for cell in row if "," in cell and _NUMBER.fullmatch(cell))
        return any(self.delimiter == ";" or not _THOUSANDS.fullmatch(cell) for cell in with_commas)

    def _refuse(self, faults: Sequence[tuple[int, str]]) -> None:
        report_problems([Problem(self.file, line, f"it {cause}") for line, cause in faults], skip=None)


def read_numeric(file: str, header: bool | None) -> NumericTable:
    """Unless `header` says, there is one if a full row without numbers comes first."""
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
    has_header = body[0] != first
    return NumericTable(file, names, [row.number for row in body], [row.cells for row in body], delimiter, has_header)


def _has_number(row: tables.Row) -> bool:
    return any(map(_NUMBER.fullmatch, row.cells))


def _width(row: tables.Row) -> int:
    return max(index for index, cell in enumerate(row.cells, 1) if cell)


def _may_be_header(first: tables.Row, rest: Sequence[tables.Row]) -> bool:
    """pandas names columns 0, 1, 2, and a spectrum's are numbers too. A word that no other row has gives those away."""
    words = {cell for cell in first.cells if cell and not _NUMBER.fullmatch(cell)}
    is_counting = first.cells[:3] == ["0", "1", "2"]
    return len(rest) > 3 and (is_counting or bool(words.difference(*(row.cells for row in rest))))
