"""Reading voxel grids from .binvox, NumPy and HDF5 files."""

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Shaped

from jtrain.errors import BadInputError
from jtrain.recipes.csg.data.binvox import parse_binvox

SUFFIXES = (".binvox", ".npy", ".npz", ".h5", ".hdf5")

_MAX_SIDE = 512
_MAX_UNPACKED_BYTES = 8 * 2**30


def read_grids(source: str | np.ndarray, name: str) -> Iterator[tuple[str, Shaped[np.ndarray, "x y z"]]]:
    """Yield the grids in a file or an array, each with its name. Raise `BadInputError` if it has none or is damaged.

    It may hold one grid or a stack of them, with or without an axis of one channel. A stack's grids are named by their
    index, as in chairs.npz[3].
    """
    try:
        with _open(source) if isinstance(source, str) else contextlib.nullcontext(source) as array:
            sides = _sides(array)
            if len(sides) == 3:
                yield name, np.reshape(array, sides)
            else:
                yield from ((f"{name}[{index}]", np.reshape(array[index], sides[1:])) for index in range(sides[0]))
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInputError(f"cannot be read, and may be cut short ({cause})") from None


def _sides(array: Any) -> list[int]:
    """Return the array's shape without its channel axis, after checking that it holds grids."""
    sides = list(array.shape)
    if len(sides) in (4, 5) and sides[-1] == 1:
        del sides[-1]
    elif len(sides) == 5 and sides[1] == 1:
        del sides[1]
    if len(sides) not in (3, 4) or not math.prod(sides) or array.dtype.kind not in "biuf":
        raise BadInputError(f"holds {array.dtype} of shape {[*array.shape]}, not numbers in [X, Y, Z] or [N, X, Y, Z]")
    if max(sides[-3:]) > _MAX_SIDE:
        raise BadInputError(f"has a side of {max(sides[-3:]):,} voxels, and the most is {_MAX_SIDE}")
    return sides


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    """Yield a file's array. For .npy and HDF5, only the parts that are indexed get read."""
    import h5py

    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".binvox":
        yield parse_binvox(Path(path).read_bytes(), _MAX_SIDE)
    elif suffix == ".npy":
        yield np.lib.format.open_memmap(path, "r")
    elif suffix == ".npz":
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > _MAX_UNPACKED_BYTES:
                raise BadInputError("unpacks to more than 8 GiB. Save it as HDF5, which is read a shape at a time")
            is_packed = {"packed", "shape"} <= {*arrays}
            # NumPy returns a member that is not an array as bytes, which `asarray` lets `_sides` refuse.
            yield _unpack_bits(arrays["packed"], arrays["shape"]) if is_packed else np.asarray(_choose_array(arrays))
    elif suffix in SUFFIXES:
        with h5py.File(path, "r") as file:
            yield _choose_array({name: entry for name, entry in file.items() if isinstance(entry, h5py.Dataset)})
    else:
        raise BadInputError(f"is none of {', '.join(SUFFIXES)}, nor a .txt file of programs")


def _choose_array(arrays: Mapping[str, Any]) -> Any:
    if "voxels" not in arrays and len(arrays) != 1:
        raise BadInputError(f"needs one array, or one named voxels, and has: {', '.join(arrays) or 'none'}")
    return arrays["voxels" if "voxels" in arrays else next(iter(arrays))]


def _unpack_bits(packed: np.ndarray, shape: np.ndarray) -> Bool[np.ndarray, "n x y z"]:
    if packed.dtype != np.uint8 or shape.dtype.kind not in "iu" or shape.ndim != 1:
        raise BadInputError("needs bytes in packed, and a list of sides in shape")
    return np.unpackbits(packed).view(bool).reshape(shape)
