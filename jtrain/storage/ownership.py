"""Telling jtrain's own unchanged output from a person's work.

Each output gets a mark, which is a digest of its name and content, so an edited file has none. In a folder that jtrain
fills, a mark is a file in `.jtrain-written/` with the digest as its name. That needs no lock, works in a bucket, and is
copied with the folder. Elsewhere it is an extended attribute of the output, which leaves nothing beside it.
"""

import contextlib
import hashlib
import os
from typing import IO

from etils import epath

from jtrain.storage.run_folder import write_atomically

MARKS = ".jtrain-written"
_ATTRIBUTE = "user.jtrain.sha256"
# Python has these two functions only on Linux, and not every file system has the attributes.
_NO_ATTRIBUTES = (AttributeError, OSError)


class Mark:
    """The evidence that jtrain wrote `content` under `name`, which is a path inside `folder`."""

    def __init__(self, folder: epath.Path, name: str, content: bytes) -> None:
        self._output = folder / name
        self._digest = hashlib.sha256(content).digest()
        self._file = folder / MARKS / hashlib.sha256(os.fsencode(name) + self._digest).hexdigest()

    def exists(self) -> bool:
        with contextlib.suppress(*_NO_ATTRIBUTES):
            if os.getxattr(self._output, _ATTRIBUTE) == self._digest:
                return True
        return self._file.exists()

    def note(self) -> bytes:
        """Return what was stored with the mark."""
        return self._file.read_bytes() if self._file.exists() else b""

    def store(self, note: bytes = b"") -> None:
        """Put the mark into the folder."""
        write_atomically(self._file, note)

    def attach(self, opened: IO[bytes]) -> None:
        """Put the mark on the output itself or, where that cannot be done, into the folder."""
        try:
            os.setxattr(opened.fileno(), _ATTRIBUTE, self._digest)
        except _NO_ATTRIBUTES:
            self.store()

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)
