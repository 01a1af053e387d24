"""Finding the files in a folder tree."""

import os
from collections.abc import Iterator


def find_files(folder: str, suffixes: tuple[str, ...], ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the files under `folder` with one of `suffixes`, in name order, skipping hidden files and folders.

    A folder that cannot be listed is yielded as if it were a file, so that the caller reports the error on reading it.
    """
    if (real_path := os.path.realpath(folder)) in ancestors:
        return  # A symbolic link to an ancestor would recurse forever.
    try:
        names = os.listdir(folder)  # Strings, because `Path`s take several times the memory in a large folder.
    except OSError:
        yield folder
        return
    names.sort()
    for path in (os.path.join(folder, name) for name in names if not name.startswith(".")):
        if os.path.isdir(path):
            yield from find_files(path, suffixes, ancestors | {real_path})
        elif path.lower().endswith(suffixes):
            yield path
