"""Bad rows, gathered so that a user hears of all of them at once."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from jtrain.data import cache
from jtrain.errors import InputError

logger = logging.getLogger(__name__)

_MOST_IN_AN_ERROR = 100
_MOST_IN_A_WARNING = 5


class Problem(NamedTuple):
    file: str
    line: int
    """From 1, or 0 where the whole file is at fault."""
    cause: str
    row: int = -1
    """The example's index in its data set, if it got as far as having one."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}"


def report_problems(problems: Sequence[Problem], skip: bool | None) -> None:
    """Raise one error that lists the problems or, with `skip`, warn of how many rows were left out.

    `skip` is None for data whose rows cannot be left out.
    """
    if not problems:
        return
    problems = sorted(set(problems))
    rows = len({problem[:2] for problem in problems})
    count = f"{rows:,} bad row{'s' * (rows > 1)}"
    if skip:
        logger.warning("Skipped %s:\n%s", count, _listing(problems, _MOST_IN_A_WARNING))
        return
    remedy = "Mend them." if skip is None else "Mend them, or leave them out with --config.data.skip_bad_rows=True."
    raise InputError(f"{count}:\n{_listing(problems, _MOST_IN_AN_ERROR)}\n{remedy}")


def _listing(problems: Sequence[Problem], most: int) -> str:
    lines = [f"  {problem}" for problem in problems[:most]]
    if len(problems) > most:
        file = cache.cache_folder() / "bad-rows.txt"
        written = cache.write_cached(file, "".join(f"{problem}\n" for problem in problems).encode())
        lines.append(f"  and {len(problems) - most:,} more" + f", all listed in {file}" * written)
    return "\n".join(lines)
