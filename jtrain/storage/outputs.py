"""Where `predict` and `eval` put their files."""

import contextlib
import errno
import functools
import io
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jtrain.errors import TrainingError, warn_once
from jtrain.storage.output_file import NamedFile, OutputFile, SparingFile, check_writable, writing_output
from jtrain.storage.run_folder import PREDICTIONS, PathLike, RunFolder, cause_of, json_line
from jtrain.system_text import as_utf8

logger = logging.getLogger(__name__)

_LONGEST_STEM = 48
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class SparingFolder(RunFolder):
    """A folder as recipes get it. Its `write` gives a file a number if someone's file has the name."""

    def write(self, name: str, content: bytes) -> str:
        return SparingFile(self, name, "folder", fills_folder=True).write(content)


class OutputFolder:
    """Where `predict` writes files: the folder that the user has named, or else `predictions` in the run folder."""

    def __init__(self, named: str | None, run: RunFolder | None) -> None:
        self._folder = RunFolder(named or os.path.join(str(run or "."), "predictions"))
        self._is_named = bool(named)
        if named:
            with writing_output(named, "--output"):
                check_writable(self._folder)

    def write(self, name: str, content: bytes) -> str | None:
        """Write a file and return its path, or None if no folder was named and the run's is read-only."""
        if not self._is_wanted:
            return None
        return SparingFile(self._folder, name, "--output", fills_folder=True).write(content)

    @functools.cached_property
    def _is_wanted(self) -> bool:
        return self._is_named or _may_write_unasked(self._folder, "--output")


def default_rows_file(run: RunFolder) -> OutputFile | None:
    """Return where `eval` writes each example's result if no file is named, or None if the run is read-only."""
    if not _may_write_unasked(run, "--predictions"):
        return None
    return SparingFile(run, PREDICTIONS, "--predictions", fills_folder=True)


@contextlib.contextmanager
def writing_rows(file: PathLike) -> Iterator[Callable[[Iterable[dict[str, Any]]], None]]:
    """Provide a function that takes rows for a JSON Lines file, which is written at the end if there are any."""
    output = file if isinstance(file, OutputFile) else NamedFile(file, "--predictions")
    output.check()
    content = io.BytesIO()

    def add(rows: Iterable[dict[str, Any]]) -> None:
        content.writelines(as_utf8(f"{json_line(row)}\n") for row in rows)

    yield add
    # A pipe's reader waits until the pipe has been opened and closed.
    if content.tell() or (isinstance(output, NamedFile) and output.is_stream):
        logger.info("Wrote each example's result to %s.", output.write(content.getvalue()))


def file_stem(title: str, identity: bytes) -> str:
    """Make a name that is safe in any file system or shell. Inputs that differ in `identity` do not share one."""
    words = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:_LONGEST_STEM].strip("-")
    return f"{words or 'input'}-{zlib.crc32(identity):08x}"


def _may_write_unasked(folder: RunFolder, option: str) -> bool:
    """Tell whether a run's folder takes files. A read-only run is still of use, so that is only a warning."""
    try:
        with writing_output(folder.name, option):
            check_writable(folder)
    except TrainingError as error:
        cause = error.__cause__ or error
        if folder.is_local and getattr(cause, "errno", None) not in _READ_ONLY:
            raise
        warn_once(f"{folder} is read-only ({cause_of(cause)}), so no files are written. To get them, give {option}.")
        return False
    return True
