"""Voxel files, and their shapes set on the model's grid."""

import contextlib
import dataclasses
import math
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from jaxtyping import Bool, Float, UInt32
from scipy import ndimage

from jtrain.recipes.csg import renderer
from jtrain.recipes.csg.binvox import parse_binvox

SUFFIXES = (".binvox", ".npy", ".npz", ".h5", ".hdf5")

Solid = UInt32[np.ndarray, "x y words"]
Shape = tuple[str, Solid | str]
"""A name, with a solid or the reason why there is none."""

_LONGEST_SIDE = 512
_MOST_UNPACKED_BYTES = 8 * 2**30


@dataclasses.dataclass(frozen=True)
class Framing:
    grid: int
    centre: bool
    fill: bool
    up: str | None

    def read(self, path: str) -> Iterator[Shape]:
        """Yield a file's shapes. Where it has several, each is named by its index, as in chairs.npz[3]."""
        try:
            with _open(path) as array:
                yield from self.split(array, path, "y" if path.lower().endswith(".binvox") else "z")
        except _FileError as error:
            yield path, str(error)
        except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            yield path, f"cannot be read, and may be cut short ({getattr(error, 'strerror', None) or error})"

    def split(self, array: Any, name: str, usual_up: str = "z") -> Iterator[Shape]:
        """Take one grid or a stack of them, with or without an axis of one channel."""
        sides = list(array.shape)
        if len(sides) == 5 and 1 in (sides[1], sides[4]):
            del sides[4 if sides[4] == 1 else 1]
        elif len(sides) == 4 and sides[3] == 1:
            del sides[3]
        if len(sides) not in (3, 4) or not math.prod(sides) or array.dtype.kind not in "biuf":
            yield name, f"holds {array.dtype} of shape {list(array.shape)}, not numbers in [X, Y, Z] or [N, X, Y, Z]"
        elif max(sides[-3:]) > _LONGEST_SIDE:
            yield name, f"has a side of {max(sides[-3:]):,} voxels, and the most is {_LONGEST_SIDE}"
        elif len(sides) == 3:
            yield name, self._set_on_grid(np.reshape(array, sides), self.up or usual_up)
        else:
            for index in range(sides[0]):
                yield f"{name}[{index}]", self._set_on_grid(np.reshape(array[index], sides[1:]), self.up or usual_up)

    def _set_on_grid(self, values: np.ndarray, up: str) -> Solid | str:
        if not (values >= 0).all():
            return "has values that are negative or not numbers. Voxels are filled above 0.5, and are not distances"
        # A turn, not a swap of axes, which would mirror the shape.
        voxels = np.rot90(values > 0.5, int(up != "z"), ("xyy".index(up.replace("z", "y")), 2))
        if not voxels.any():
            return "is empty: no voxel is above 0.5"
        box = ndimage.find_objects(voxels.view(np.int8))[0]
        side, voxels = max(voxels.shape), ndimage.binary_fill_holes(voxels[box]) if self.fill else voxels[box]
        shares = voxels.astype(np.float32)
        for length, kept in zip(voxels.shape, box, strict=True):
            start = (side - length + 1) // 2 if self.centre else kept.start
            shares = np.tensordot(shares, _coverage(side, self.grid)[start : start + length], (0, 0))
        resampled = shares >= 0.5 - 1e-4
        return renderer.pack(resampled) if resampled.any() else f"is too thin to show on a grid of {self.grid}"


class _FileError(Exception):
    pass


@contextlib.contextmanager
def _open(path: str) -> Iterator[Any]:
    """Yield an array that, where the format allows, is read only as it is indexed."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".binvox":
        try:
            voxels = parse_binvox(Path(path).read_bytes(), _LONGEST_SIDE)
        except ValueError as error:
            raise _FileError(error) from None
        yield voxels
    elif suffix == ".npy":
        yield np.lib.format.open_memmap(path, "r")
    elif suffix == ".npz":
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > _MOST_UNPACKED_BYTES:
                raise _FileError("unpacks to more than 8 GiB. Save it as HDF5, which is read a shape at a time")
            is_packed = {"packed", "shape"} <= {*arrays}
            # A member that is no array comes back as bytes.
            yield _unpacked(arrays["packed"], arrays["shape"]) if is_packed else np.asarray(_only(arrays))
    elif suffix in SUFFIXES:
        with h5py.File(path, "r") as file:
            yield _only({name: entry for name, entry in file.items() if isinstance(entry, h5py.Dataset)})
    else:
        raise _FileError(f"is none of {', '.join(SUFFIXES)}, nor a .txt file of programs")


def _only(arrays: Mapping[str, Any]) -> Any:
    if "voxels" not in arrays and len(arrays) != 1:
        raise _FileError(f"needs one array, or one named voxels, and has: {', '.join(arrays) or 'none'}")
    return arrays["voxels" if "voxels" in arrays else next(iter(arrays))]


def _unpacked(packed: np.ndarray, shape: np.ndarray) -> Bool[np.ndarray, "n x y z"]:
    if packed.dtype != np.uint8 or shape.dtype.kind not in "iu" or shape.ndim != 1:
        raise _FileError("needs bytes in packed, and a list of sides in shape")
    return np.unpackbits(packed).view(bool).reshape(shape)


def _coverage(old: int, new: int) -> Float[np.ndarray, "old new"]:
    """Return the share of each new voxel that each old one covers, along one axis."""
    edges, starts = np.arange(old + 1)[:, None] * new / old, np.arange(new)
    return np.maximum(np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts), 0).astype(np.float32)
