"""The folder that `predict` writes lines and pages to, for people to correct. It never replaces their work."""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Iterator

from jtrain.data import cache
from jtrain.errors import list_some
from jtrain.storage.run_folder import RunFolder, reading

logger = logging.getLogger(__name__)

_RECORD, _LIST = ".jtrain-written.json", "least-confident.tsv"


class CorrectionFolder:
    """Keeps a digest of each text that it writes. A file with another digest, or with none, is someone's work."""

    def __init__(self, path: str) -> None:
        self._folder, self._kept, self._used = RunFolder(path), list[str](), set[str]()
        self._written: dict[str, tuple[int, float | None]] = {}
        # Without a sound record every text counts as edited, which loses nothing.
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            self._written = {name: (a, b) for name, (a, b) in json.loads(self._read(_RECORD) or "{}").items()}

    def add_image(self, stem: str, suffix: str, content: bytes, text_suffix: str) -> str:
        """Store an image, and return its stem. That gets a number if another image, or another's text, has the name."""
        stems = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
        for free in (x for x in stems if x.casefold() not in self._used):
            found = self._read(free + suffix)
            if found == content or (found is None and self._read(free + text_suffix) is None):
                break
        if found is None:
            self._folder.write(free + suffix, content)
        self._used.add(free.casefold())
        return free

    def add_text(self, name: str, content: bytes, confidence: float | None = None) -> tuple[str, bool]:
        """Write a text unless it has been edited. Return its path, and whether it was written."""
        if is_written := self._read(name) is None or self._is_unedited(name):
            self._folder.write(name, content)
            self._written[name] = cache.digest(content), confidence
        else:
            self._kept.append(name)
        return os.path.join(self._folder.name, name), is_written

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """At the end of the block, save the digests, and list the lines that nobody has corrected yet."""
        try:
            yield
        finally:
            unedited = [
                (x, name) for name, (_, x) in self._written.items() if x is not None and self._is_unedited(name)
            ]
            if any(confidence is not None for _, confidence in self._written.values()):
                # A spreadsheet would take a name that begins with = for a formula.
                rows = "".join(f"{confidence:.4f}\t./{name}\n" for confidence, name in sorted(unedited))
                path, is_written = self.add_text(_LIST, f"confidence\tfile\n{rows}".encode(errors="replace"))
                if is_written:
                    logger.info("%s lists the lines to check, with the least confident first.", path)
            if self._written:
                self._folder.write(_RECORD, json.dumps(self._written).encode())
            if self._kept:
                logger.warning("These files have been edited, and are kept as they are: %s.", list_some(self._kept))

    def _is_unedited(self, name: str) -> bool:
        content = self._read(name) if name in self._written else None
        return content is not None and cache.digest(content) == self._written[name][0]

    def _read(self, name: str) -> bytes | None:
        with reading(os.path.join(self._folder.name, name)):
            return (self._folder.path / name).read_bytes() if (self._folder.path / name).exists() else None
