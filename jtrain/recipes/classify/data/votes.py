"""Parses raters' votes, which a CSV file holds as strings of zeros and ones such as `01101`."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int

from jtrain.errors import InputError

# The ways in which a spreadsheet is told that digits are text: '0101 and ="0101".
_DIGITS = re.compile(r"""(?:'|=")?([01 ]+)"?""")
_LIST = re.compile(r"\[([01,\s]+)\]")


def count_votes(cells: Sequence[str], restore: bool | None, place: Callable[[int], str]) -> Int[np.ndarray, "n 2"]:
    """Count the negative and positive votes of each cell. Both counts are 0 for a cell that does not hold votes.

    `restore` is `data.restore_zeros`. `place` says where a row is, for the error message.
    """
    matches = (_DIGITS.fullmatch(cell) or _LIST.fullmatch(cell) for cell in cells)
    votes = [re.sub("[^01]", "", match[1]) if match else "" for match in matches]
    if restore is not False and (row := _first_stripped(cells)) is not None:
        most = max(map(len, votes))
        if restore is None:
            raise InputError(
                f"{place(row)}: the votes {cells[row]} are fewer than other rows', and no row's begin with 0, "
                "so a spreadsheet may have dropped the leading zeros. Pass --config.data.restore_zeros=True if every "
                f"image of this file has {most} votes, or False if the votes are right as they are."
            )
        votes = [digits and digits.zfill(most) for digits in votes]
    return np.array([(digits.count("0"), digits.count("1")) for digits in votes], int).reshape(-1, 2)


def _first_stripped(cells: Sequence[str]) -> int | None:
    """Return the first row that seems to have lost its leading zeros, if no other row has kept any."""
    numbers = [cell for cell in cells if cell.isdecimal()]
    if any(len(cell) > 1 and cell.startswith("0") for cell in numbers):
        return None
    most = max(map(len, numbers), default=0)
    return next((row for row, cell in enumerate(cells) if cell.isdecimal() and len(cell) < most), None)
