"""The files in a user's folder."""

import os
from collections.abc import Iterator


def find_files(folder: str, suffixes: tuple[str, ...], above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield those of these kinds in a folder and below it, in name order, leaving out hidden files and folders.

    A folder that cannot be listed is yielded itself, so that reading it reports why.
    """
    if (real := os.path.realpath(folder)) in above:
        return  # A link back up the tree.
    try:
        names = os.listdir(folder)  # Bare names: as `Path`s, a large folder's would take several times the memory.
    except OSError:
        yield folder
        return
    names.sort()
    for path in (os.path.join(folder, name) for name in names if not name.startswith(".")):
        if os.path.isdir(path):
            yield from find_files(path, suffixes, above | {real})
        elif path.lower().endswith(suffixes):
            yield path
