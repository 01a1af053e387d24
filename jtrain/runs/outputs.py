"""The files that `predict` writes beside its rows."""

import logging
import os
import re
import zlib

from jtrain.errors import TrainingError
from jtrain.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_LONGEST_STEM = 48


class Outputs:
    """The folder that the user has named or, failing that, `predictions` in the run's own."""

    def __init__(self, named: str | None, run: RunFolder | None) -> None:
        self._folder = RunFolder(named or os.path.join(str(run or "."), "predictions"))
        self._has_failed = False

    def write(self, name: str, content: bytes) -> str | None:
        """Return the file's path, or None if it cannot be written: the rows are worth having without it."""
        if self._has_failed:
            return None
        try:
            return self._folder.write(name, content)
        except TrainingError as error:
            cause = getattr(error.__cause__, "strerror", error.__cause__)
            logger.warning("Cannot write in %s (%s). Name another folder with --output.", self._folder, cause)
            self._has_failed = True
            return None


def file_stem(title: str, identity: bytes) -> str:
    """Make a name that is safe in any file system or shell. Inputs that differ in `identity` do not share one."""
    words = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:_LONGEST_STEM].strip("-")
    return f"{words or 'input'}-{zlib.crc32(identity):08x}"
