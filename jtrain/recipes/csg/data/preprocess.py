"""From a voxel grid of any size and orientation to a solid on the model's grid."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

import numpy as np
from jaxtyping import Float, Shaped

from jtrain.errors import BadInputError
from jtrain.recipes.csg.config import CsgDataConfig
from jtrain.recipes.csg.data.voxels import read_grids
from jtrain.recipes.csg.renderer import Solid, pack

Shapes = Iterator[tuple[str, Callable[[], Solid]]]
"""Each shape's name, with a function that returns its solid or raises `BadInputError`.

The work is deferred so that one bad shape does not end the iteration over a file that holds many.
"""


def read_shapes(source: str | np.ndarray, name: str, config: CsgDataConfig) -> Shapes:
    """Yield the shapes of a voxel file or an array. A file that cannot be read yields one shape, which fails."""
    up = config.up or ("y" if name.lower().endswith(".binvox") else "z")
    try:
        for grid_name, values in read_grids(source, name):
            yield grid_name, partial(preprocess, values, config, up)
    except BadInputError as error:
        yield name, partial(reject, str(error))


def reject(cause: str) -> NoReturn:
    """Stand in for the function of a shape that is already known to be bad."""
    raise BadInputError(cause)


def preprocess(values: Shaped[np.ndarray, "x y z"], config: CsgDataConfig, up: str) -> Solid:
    """Threshold a grid, rotate its `up` axis to z, fill its cavities, centre it in a cube and resample it."""
    from scipy import ndimage

    if not (values >= 0).all():
        raise BadInputError("has values that are negative or not numbers. Give occupancies, not signed distances")
    voxels = values > 0.5
    if up != "z":
        voxels = np.rot90(voxels, axes=("xy".index(up), 2))  # Swapping the axes instead would mirror the shape.
    if not voxels.any():
        raise BadInputError("is empty: no voxel is above 0.5")
    box, side = ndimage.find_objects(voxels.view(np.int8))[0], max(voxels.shape)
    shares = (ndimage.binary_fill_holes(voxels[box]) if config.fill else voxels[box]).astype(np.float32)
    for length, extent in zip(shares.shape, box, strict=True):
        start = (side - length + 1) // 2 if config.centre else extent.start
        shares = np.tensordot(shares, _resampling_matrix(side, config.grid)[start : start + length], (0, 0))
    if not (resampled := shares >= 0.5 - 1e-4).any():
        raise BadInputError(f"is too thin to show on a grid of {config.grid}")
    return pack(resampled)


def _resampling_matrix(old: int, new: int) -> Float[np.ndarray, "old new"]:
    """Return the share of each new voxel that each old one covers, along one axis."""
    edges, starts = np.arange(old + 1)[:, None] * new / old, np.arange(new)
    return np.maximum(np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts), 0).astype(np.float32)
