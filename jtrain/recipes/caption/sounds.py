"""Where a clip's frames come from: a sound file, an HDF5 file or a Kaldi archive."""

import abc
import dataclasses
import os
import zlib
from pathlib import Path

import h5py
import numpy as np

from jtrain.data import cache
from jtrain.errors import InputError, name_extra
from jtrain.recipes.caption.frontend import ClipError, Frames, FrontEnd


class Sound(abc.ABC):
    is_computed = False
    """Whether its frames cost enough to be worth a copy in the cache."""

    @abc.abstractmethod
    def frames(self, front_end: FrontEnd) -> Frames: ...

    @abc.abstractmethod
    def identity(self) -> str:
        """Return a text that changes when the sound does, without reading it."""

    def checksum(self, frames: Frames) -> int:
        """Sum up the content, in a way that is the same on every machine."""
        return zlib.crc32(frames.tobytes())


@dataclasses.dataclass(frozen=True)
class SoundFile(Sound):
    path: str
    is_computed = True

    def __str__(self) -> str:
        return self.path

    def frames(self, front_end: FrontEnd) -> Frames:
        return front_end.log_mel(front_end.read(self.path))

    def identity(self) -> str:
        return str(cache.file_stamp(self.path))

    def checksum(self, frames: Frames) -> int:
        return zlib.crc32(Path(self.path).read_bytes())


@dataclasses.dataclass(frozen=True)
class Hdf5Matrix(Sound):
    path: str
    key: str

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"

    def frames(self, front_end: FrontEnd) -> Frames:
        try:
            with h5py.File(self.path, "r") as file:
                matrix = file.get(self.key)
                if not isinstance(matrix, h5py.Dataset) or matrix.dtype.kind not in "fiu":
                    raise ClipError("is not there" if matrix is None else "is not an array of numbers")
                _check_shape(matrix.shape, front_end)
                return _finite(matrix[()])
        except OSError as error:
            raise ClipError(f"cannot be read ({os.strerror(error.errno) if error.errno else error})") from None

    def identity(self) -> str:
        return f"{cache.file_stamp(self.path)} {self.key}"


@dataclasses.dataclass(frozen=True)
class KaldiMatrix(Sound):
    path: str
    offset: int

    def __str__(self) -> str:
        return f"{self.path}:{self.offset}"

    def frames(self, front_end: FrontEnd) -> Frames:
        try:
            import kaldi_native_io
        except ImportError:
            raise InputError(f"Kaldi archives need {name_extra('kaldi')}") from None
        if not os.path.isfile(self.path):
            raise ClipError("cannot be read (there is no such file)")
        # Kaldi runs a name that starts or ends with a bar as a command. This one starts at the root and ends in digits.
        address = f"{os.path.abspath(self.path)}:{self.offset}"
        try:
            shape = kaldi_native_io.MatrixShape.read(address)
            _check_shape((shape.num_rows, shape.num_cols), front_end)
            matrix = kaldi_native_io.FloatMatrix.read(address)
            return _finite(matrix.numpy())
        except RuntimeError:
            raise ClipError("is not a Kaldi matrix, or is cut short") from None

    def identity(self) -> str:
        return f"{cache.file_stamp(self.path)} {self.offset}"


def _check_shape(shape: tuple[int, ...] | None, front_end: FrontEnd) -> None:
    if not shape or len(shape) != 2 or shape[1] != front_end.mels or shape[0] < 1:
        raise ClipError(f"is {list(shape or ())}, but must be [frames, {front_end.mels}], as audio.mels says")
    front_end.check_length((shape[0] - 1) * front_end.hop / front_end.rate)


def _finite(matrix: Frames) -> Frames:
    if not np.isfinite(matrix).all():
        raise ClipError("holds numbers that are not finite")
    return matrix.astype(np.float32)
