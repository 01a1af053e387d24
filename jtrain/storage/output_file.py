"""The one writer of the files that commands produce. It replaces only jtrain's own unchanged output."""

import contextlib
import errno
import itertools
import os
import stat
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path

from jtrain.errors import InputError, warn_once
from jtrain.storage.ownership import MARKS, Mark
from jtrain.storage.run_folder import PathLike, RunFolder, replacing, writing
from jtrain.system_text import as_system_path

# Between reading a file and looking for its mark, another thread must not replace both.
_lock = threading.RLock()


class OutputFile:
    """A file that jtrain has named. The folder may be somebody else's, so a link or a device there is not followed.

    Args:
        folder: Where the file goes.
        name: Its path inside the folder.
        option: How the user can name another place, for messages.
        fills_folder: Whether the folder is one for jtrain's outputs, and so may hold their marks.
    """

    def __init__(self, folder: RunFolder, name: str, option: str, fills_folder: bool = False) -> None:
        self._folder, self._name = folder, as_system_path(name)
        self._option, self._fills_folder = option, fills_folder
        self._path = folder.path / self._name

    def __fspath__(self) -> str:
        """Return the path as the user would type it."""
        return os.path.join(self._folder.name, self._name)

    def __str__(self) -> str:
        return os.fspath(self)

    def read(self) -> bytes | None:
        """Return the content, or None if there is no plain file."""
        with self._writing():
            is_file = os.path.isfile(self._path) if self._folder.is_local else self._path.exists()
            return self._path.read_bytes() if is_file else None

    def own_note(self) -> bytes | None:
        """Return the note that the file was written with, or None unless it is jtrain's own unchanged output."""
        with _lock, self._writing():
            found = self.read()
            if found is None or os.path.islink(self._path):
                return None
            mark = self._mark(found)
            return mark.note() if mark.exists() else None

    def is_free(self, content: bytes | None = None) -> bool:
        """Tell whether writing, of this content if it is known, would lose nothing."""
        with _lock:
            found = self.read()
            if found is None:
                return not os.path.lexists(self._path)
            if os.path.islink(self._path):
                return found == content
            # An empty file is what `mktemp` leaves.
            return found in (b"", content) or self.own_note() is not None

    def check(self, content: bytes | None = None) -> None:
        """Raise now what `write` would raise: `InputError` for someone's file, or `TrainingError` if it cannot work."""
        self._check_is_free(content)
        with self._writing():
            check_writable(RunFolder(self._path.parent))

    def write(self, content: bytes, note: bytes = b"") -> str:
        """Write the whole file or none of it, and return its path."""
        with _lock, self._writing():
            self._check_is_free(content)
            found, mark = self.read(), self._mark(content)
            keeps_marks = self._fills_folder or (self._folder.path / MARKS).exists()
            # The mark comes first, so that the output has one wherever the process is killed.
            if keeps_marks:
                mark.store(note)
            if not os.path.islink(self._path):
                with replacing(self._path) as opened:
                    opened.write(content)
                    if not keeps_marks:
                        mark.attach(opened)
            if found is not None and found != content:
                self._mark(found).remove()
        return os.fspath(self)

    def adopt(self, note: bytes = b"") -> None:
        """Count the file as jtrain's own, as it is now."""
        with _lock, self._writing():
            self._mark(self.read() or b"").store(note)

    def _check_is_free(self, content: bytes | None) -> None:
        with self._writing():
            if os.path.isdir(self._path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            if not self.is_free(content):
                raise InputError(
                    f"This would replace {self}, which jtrain did not write, or which has been changed since. "
                    f"Move or delete it, or name another {self._option}."
                )
            if self._is_read_only():
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def _is_read_only(self) -> bool:
        return os.path.isfile(self._path) and not os.access(self._path, os.W_OK)

    def _mark(self, content: bytes) -> Mark:
        return Mark(self._folder.path, self._name, content)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return writing_output(self, self._option)


class SparingFile(OutputFile):
    """A file whose name jtrain is free to choose. If someone's file has the name, it gets a number."""

    def check(self, content: bytes | None = None) -> None:
        self._first_free(content).check(content)

    def write(self, content: bytes, note: bytes = b"") -> str:
        with _lock:
            path = self._first_free(content).write(content, note)
        if path != os.fspath(self):
            warn_once(f"{self} is kept, since it is not jtrain's own unchanged output. The new one is {path}.")
        return path

    def _first_free(self, content: bytes | None) -> OutputFile:
        stem, suffix = os.path.splitext(self._name)
        numbered = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
        names = itertools.chain([self._name], numbered)
        files = (OutputFile(self._folder, name, self._option, self._fills_folder) for name in names)
        return next(file for file in files if file.is_free(content) and not file._is_read_only())


class NamedFile(OutputFile):
    """A file that the user has named. A link is followed, and a pipe or a device is written into."""

    def __init__(self, path: PathLike, option: str) -> None:
        self._given = os.fspath(path)
        if self._given.endswith("/"):
            raise InputError(f"{self._given} is the name of a folder. Name a file there.")
        self.target = as_system_path(os.path.expanduser(self._given))
        """The path to open."""
        folder, name = os.path.split(self.target if "://" in self.target else os.path.realpath(self.target))
        super().__init__(RunFolder(folder), name, option)

    def __fspath__(self) -> str:
        return self._given

    @property
    def is_stream(self) -> bool:
        """Whether it is a pipe, a device, or what stdout or stderr goes to."""
        if not os.path.exists(self.target) or os.path.isdir(self.target):
            return False
        return not stat.S_ISREG(os.stat(self.target).st_mode) or self._standard_stream() is not None

    def check(self, content: bytes | None = None) -> None:
        # Opening a pipe to try it would end its reader's input.
        if not self.is_stream:
            super().check(content)

    def write(self, content: bytes, note: bytes = b"") -> str:
        if not self.is_stream:
            return super().write(content, note)
        # Opening /dev/stdout anew would empty a file that it goes to, and what is printed later would overwrite this.
        number = self._standard_stream()
        with self._writing(), open(self.target if number is None else os.dup(number), "wb") as opened:
            opened.write(content)
        return os.fspath(self)

    def _standard_stream(self) -> int | None:
        for number in (1, 2):
            with contextlib.suppress(OSError):  # It may be closed.
                if os.path.samestat(os.stat(self.target), os.fstat(number)):
                    return number
        return None


def write_together(folder: RunFolder, files: Mapping[str, bytes], option: str) -> list[str]:
    """Write the files in order and return their paths. If any would replace someone's file, none is written."""
    outputs = {name: OutputFile(folder, name, option) for name in files}
    for name, output in outputs.items():
        output.check(files[name])
    return [output.write(files[name]) for name, output in outputs.items()]


def writing_output(path: PathLike, option: str) -> contextlib.AbstractContextManager[None]:
    """Turn a failed write into a `TrainingError` that says how to name another place."""
    return writing(path, advice=f"Put that right, or name another {option}.")


def check_writable(folder: RunFolder) -> None:
    """Raise the error that making a file in the folder would give. The folder need not exist yet."""
    parent = folder.path
    if folder.is_local:
        parent = next(x for x in (parent, *parent.parents) if Path(x).exists())
    trial = parent / f".jtrain-{uuid.uuid4().hex}.partial"
    trial.write_bytes(b"")
    trial.unlink()
