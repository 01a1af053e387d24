"""The places where a clip can be: an audio file, or precomputed features in an HDF5 file or a Kaldi archive."""

import abc
import dataclasses
import os
from pathlib import Path

import numpy as np

from jtrain.data import cache
from jtrain.errors import BadInputError, InputError, name_extra
from jtrain.recipes.caption.data.frontend import Frames, FrontEnd


@dataclasses.dataclass(frozen=True)
class Audio(abc.ABC):
    """The location of one clip's audio or features. Messages name it by its `str`."""

    path: str

    @abc.abstractmethod
    def frames(self, front_end: FrontEnd) -> Frames:
        """Return its log-mel features, or raise `BadInputError`."""

    def stamp(self) -> str:
        """Return a text that changes when the audio does, without reading it."""
        return f"{self} {cache.file_stamp(self.path)}"

    def content(self, frames: Frames) -> bytes:
        """Return the bytes that identify the clip. They must be the same on every machine, unlike computed features."""
        return frames.tobytes()


class AudioFile(Audio):
    """A file that libsndfile decodes, such as WAV or FLAC."""

    def __str__(self) -> str:
        return self.path

    def frames(self, front_end: FrontEnd) -> Frames:
        return front_end.log_mel(front_end.read(self.path))

    def content(self, frames: Frames) -> bytes:
        return Path(self.path).read_bytes()


@dataclasses.dataclass(frozen=True)
class Hdf5Matrix(Audio):
    """Precomputed features: the data set `key` of an HDF5 file."""

    key: str

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"

    def frames(self, front_end: FrontEnd) -> Frames:
        import h5py

        try:
            with h5py.File(self.path, "r") as file:
                matrix = file.get(self.key)
                if not isinstance(matrix, h5py.Dataset) or matrix.dtype.kind not in "fiu":
                    raise BadInputError("is not there" if matrix is None else "is not an array of numbers")
                _check_shape(matrix.shape, front_end)
                return _finite(matrix[()])
        except OSError as error:
            raise BadInputError(f"cannot be read ({os.strerror(error.errno) if error.errno else error})") from None


@dataclasses.dataclass(frozen=True)
class KaldiMatrix(Audio):
    """Precomputed features: the matrix at a byte offset in a Kaldi archive."""

    offset: int

    def __str__(self) -> str:
        return f"{self.path}:{self.offset}"

    def frames(self, front_end: FrontEnd) -> Frames:
        try:
            import kaldi_native_io
        except ImportError:
            raise InputError(f"Kaldi archives need {name_extra('kaldi')}") from None
        if not os.path.isfile(self.path):
            raise BadInputError("cannot be read (there is no such file)")
        # Kaldi runs a name that starts or ends with "|" as a command. An absolute path with an offset does neither.
        address = os.fsencode(f"{os.path.abspath(self.path)}:{self.offset}")
        try:
            shape = kaldi_native_io.MatrixShape.read(address)
            _check_shape((shape.num_rows, shape.num_cols), front_end)
            matrix = kaldi_native_io.FloatMatrix.read(address)  # It owns the memory that `numpy` views.
            return _finite(matrix.numpy())
        except RuntimeError:
            raise BadInputError("is not a Kaldi matrix, or is cut short") from None


def _check_shape(shape: tuple[int, ...] | None, front_end: FrontEnd) -> None:
    if not shape or len(shape) != 2 or shape[1] != front_end.mels or shape[0] < 1:
        raise BadInputError(f"is {list(shape or ())}, but must be [frames, {front_end.mels}], as audio.mels says")
    front_end.check_length((shape[0] - 1) * front_end.hop / front_end.rate)


def _finite(matrix: Frames) -> Frames:
    if not np.isfinite(matrix).all():
        raise BadInputError("holds numbers that are not finite")
    return matrix.astype(np.float32)
