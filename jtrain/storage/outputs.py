"""The files that `predict` writes beside its rows."""

import logging
import os
import re
import zlib

from jtrain.errors import TrainingError
from jtrain.storage.run_folder import RunFolder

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
            cause = getattr(error.__cause__, "strerror", error.__cause__)
            logger.warning("Cannot write in %s (%s). Name another folder with --output.", self._folder, cause)
            self._has_failed = True
            return None


def file_stem(title: str, identity: bytes) -> str:
    """Make a name that is safe in any file system or shell. Inputs that differ in `identity` do not share one."""
    words = "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:_LONGEST_STEM].strip("-")
    return f"{words or 'input'}-{zlib.crc32(identity):08x}"
