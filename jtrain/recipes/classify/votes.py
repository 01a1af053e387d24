"""Raters' votes, written as a string of zeros and ones."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jtrain.errors import InputError

# Lists, and the ways in which a spreadsheet is told that digits are text: '0101 and ="0101".
_WRAPPING = re.compile(r"""[\s,;\[\]'"=]""")


def count_votes(cells: Sequence[str], per_image: int | None, file: str, lines: Sequence[int]) -> Int[np.ndarray, "n 2"]:
    """Return each row's negative and positive votes, or zeros for a row that is not votes."""
    votes = [digits if re.fullmatch("[01]+", digits := _WRAPPING.sub("", cell)) else "" for cell in cells]
    if per_image is None and (row := _first_stripped(cells)) is not None:
        raise InputError(
            f"{file}:{lines[row]}: the votes {cells[row]} are fewer than other rows', and no row's begin with 0, so a "
            "spreadsheet may have dropped the leading zeros. Pass --config.data.votes_per_image=N to put them back, "
            "or 0 if the votes are right as they are."
        )
    votes = [digits and digits.zfill(per_image or 0) for digits in votes]
    return np.array([(digits.count("0"), digits.count("1")) for digits in votes], int).reshape(-1, 2)


def _first_stripped(cells: Sequence[str]) -> int | None:
    numbers = [cell for cell in cells if cell.isdecimal()]
    if any(len(cell) > 1 and cell.startswith("0") for cell in numbers):
        return None
    most = max(map(len, numbers), default=0)
    return next((row for row, cell in enumerate(cells) if cell.isdecimal() and len(cell) < most), None)
