"""Finds sounds by name: in a folder, an HDF5 file, a table of either, or a Kaldi script file."""

import collections
import os
import posixpath
from collections.abc import Iterator, Sequence

import h5py

from jtrain.data import tables, text
from jtrain.data.folders import find_files
from jtrain.data.handles import open_hdf5
from jtrain.data.problems import Problem, report_problems
from jtrain.errors import InputError
from jtrain.recipes.caption.frontend import SUFFIXES, ClipError
from jtrain.recipes.caption.sounds import Hdf5Matrix, KaldiMatrix, Sound, SoundFile

Listing = Iterator[tuple[str, Sound]]

_HDF5, _TABLES = (".h5", ".hdf5"), (".csv", ".tsv", ".txt")
_PLACE_COLUMNS = ("hdf5path", "filename")


class Library:
    """A name matches with or without its folders and its suffix, and however its accents are encoded."""

    def __init__(self, address: str, root: str | None) -> None:
        self._address = address
        self._by_key: dict[tuple[int, str], set[Sound]] = collections.defaultdict(set)
        for name, sound in list_sounds(address, root):
            for key in _keys(name):
                self._by_key[key].add(sound)
        self._is_folder = os.path.isdir(address)

    def find(self, names: Sequence[str]) -> Sound:
        for name in names:
            if (
                self._is_folder
                and name.lower().endswith(SUFFIXES)
                and os.path.isfile(path := text.resolve_path(name, self._address))
            ):
                return SoundFile(path)
            for key in _keys(name):
                if len(found := self._by_key.get(key, set())) > 1:
                    raise ClipError(f"matches {' and '.join(sorted(map(str, found))[:2])}")
                if found:
                    return next(iter(found))
        raise ClipError(f"has no audio in {self._address}")


def _keys(name: str) -> list[tuple[int, str]]:
    """From the strictest to the loosest."""
    name = text.normalise(name).replace("\\", "/").strip()
    stem, suffix = posixpath.splitext(name)
    stem = stem if suffix.lower() in SUFFIXES else name
    return list(enumerate((name, stem, posixpath.basename(stem).strip())))


def is_collection(address: str) -> bool:
    return os.path.isdir(address) or address.lower().endswith((*_HDF5, *_TABLES, ".scp", ".ark"))


def list_sounds(address: str, root: str | None) -> Listing:
    """Yield each sound with its name. Relative paths in a list start from `root`, or else from the list's folder."""
    if not os.path.exists(address):
        raise InputError(f"{address}: there is no such file or folder.")
    if os.path.isdir(address):
        return ((os.path.relpath(path, address), SoundFile(path)) for path in find_files(address, SUFFIXES))
    folder, suffix = root or os.path.dirname(address), os.path.splitext(address)[1].lower()
    if suffix in _HDF5:
        return _list_hdf5(address)
    if suffix in _TABLES:
        return _list_table(address, folder)
    if suffix == ".scp":
        return _list_script(address, folder)
    raise InputError(
        f"{address} is not a folder, an .h5 file, a .csv list of either, or a Kaldi .scp file."
        + " Name the archive's .scp file, which Kaldi writes with ark,scp:." * (suffix == ".ark")
    )


def _list_hdf5(path: str) -> Listing:
    names: list[str] = []
    with open_hdf5(path) as file:
        file.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    return ((name, Hdf5Matrix(path, name)) for name in names)


def _list_table(file: str, folder: str) -> Listing:
    lines = text.read_lines(file)
    header = tables.find_header(lines, lambda names: "audioid" in names and not set(names).isdisjoint(_PLACE_COLUMNS))
    if header is None:
        raise InputError(f"{file} needs a header with audio_id, and either hdf5_path or file_name.")
    column = next(name for name in _PLACE_COLUMNS if name in header.names)
    problems: list[Problem] = []
    for row in tables.read_body(file, lines, header, True, problems):
        name, written = (row.cells[header.names.index(key)] for key in ("audioid", column))
        path = _resolve(written, folder)
        yield name, Hdf5Matrix(path, name) if column == "hdf5path" else SoundFile(path)
    report_problems(problems, skip=None)


def _list_script(file: str, folder: str) -> Listing:
    for number, line in enumerate(text.read_lines(file), 1):
        if not (parts := line.removeprefix("\ufeff").split(maxsplit=1)):
            continue
        place = "".join(parts[1:]).strip()
        archive, _, offset = place.rpartition(":")
        if "|" in place:
            raise InputError(
                f"{file}:{number}: this is a shell command, which jtrain never runs. Save its output as an archive."
            )
        if place.lower().endswith(SUFFIXES):
            yield parts[0], SoundFile(_resolve(place, folder))
        elif archive and offset.isdecimal():
            yield parts[0], KaldiMatrix(_resolve(archive, folder), int(offset))
        else:
            raise InputError(
                f"{file}:{number}: expected KEY FILE.ark:OFFSET, or KEY FILE.wav, but found {line.strip()[:80]!r}."
            )


def _resolve(written: str, folder: str) -> str:
    """Kaldi and the original write paths that start from the folder in which they ran."""
    beside = text.resolve_path(written, folder)
    return os.path.abspath(written if not os.path.exists(beside) and os.path.exists(written) else beside)
