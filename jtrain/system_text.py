"""Text that comes from the system or goes to it, whatever the locale.

Where the locale is not UTF-8, Python holds each byte of a path or an argument that it cannot decode as a surrogate.
"""

import os
import re

_UNDECODED = re.compile("[\udc80-\udcff]+")


def as_utf8(text: str) -> bytes:
    """Encode text for a file. A byte that is not UTF-8 becomes an escape, which JSON reads back as it was."""

    def decode(match: re.Match[str]) -> str:
        return match[0].encode(errors="surrogateescape").decode(errors="surrogateescape")

    return _UNDECODED.sub(decode, text).encode(errors="backslashreplace")


def as_system_path(path: str) -> str:
    """Spell a path as this process would get it from the system. A stored one may have been written in any locale."""
    try:
        return os.fsdecode(os.fsencode(path))
    except UnicodeEncodeError:
        return os.fsdecode(as_utf8(path))
