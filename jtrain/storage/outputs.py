"""The files that `predict` writes beside its rows, and the one that `eval` writes its rows to."""

import contextlib
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from etils import epath

from jtrain.errors import TrainingError
from jtrain.storage.run_folder import PathLike, RunFolder, cause_of, json_line, replacing, writing

logger = logging.getLogger(__name__)

_LONGEST_STEM = 48


class OutputFolder:
    """Where `predict` writes files: the folder that the user has named, or else `predictions` in the run folder."""

    def __init__(self, named: str | None, run: RunFolder | None) -> None:
        self._folder = RunFolder(named or os.path.join(str(run or "."), "predictions"))
        self._has_failed = False

    def write(self, name: str, content: bytes) -> str | None:
        """Write a file and return its path. If that fails, warn once and return None, so that predicting goes on."""
        if self._has_failed:
            return None
        try:
            return self._folder.write(name, content)
        except TrainingError as error:
            cause = cause_of(error.__cause__ or error)
            logger.warning("Cannot write in %s (%s). Name another folder with --output.", self._folder, cause)
            self._has_failed = True
            return None


@contextlib.contextmanager
def writing_rows(file: PathLike) -> Iterator[Callable[[Iterable[dict[str, Any]]], None]]:
    """Provide a function that streams rows to a JSON Lines file, which is put in place at the end if it has any.

    A failed write is only a warning, because the metrics are still useful where the folder is read-only.
    """
    opened: IO[bytes] | None = None
    failure: TrainingError | None = None

    def write(rows: Iterable[dict[str, Any]]) -> None:
        nonlocal opened, failure
        for row in () if failure else rows:
            try:
                with writing(file):
                    opened = opened or stack.enter_context(replacing(epath.Path(os.path.expanduser(file))))
                    opened.write(f"{json_line(row)}\n".encode(errors="backslashreplace"))
            except TrainingError as error:
                failure = error
                return

    with contextlib.ExitStack() as stack:
        yield write
        try:
            with writing(file), stack.pop_all():
                if failure:
                    raise failure
        except TrainingError as error:
            cause = cause_of(error.__cause__ or error)
            logger.warning("Cannot write %s (%s). Name another file with --predictions.", file, cause)
        else:
            if opened:
                logger.info("Wrote each example's result to %s.", file)


def file_stem(title: str, identity: bytes) -> str:
    """Make a name that is safe in any file system or shell. Inputs that differ in `identity` do not share one."""
    words = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:_LONGEST_STEM].strip("-")
    return f"{words or 'input'}-{zlib.crc32(identity):08x}"
