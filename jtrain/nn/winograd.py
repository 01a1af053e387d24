"""3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), as three matrix products.

A 4x4 tile of outputs takes 36 multiplications for each pair of channels, where the direct sum takes 144.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

TILE_WIDTH = 4

# Interpolation points, by their number. Pairing 2 with -1/2 keeps the entries of the transforms, and so the
# rounding error, smaller than the textbook 2 and -2.
_POINTS = {3: (0, 1, -1), 5: (0, 1, -1, 2, -0.5), 6: (0, 1, -1, 2, -0.5, 0.5)}


class _Transforms(NamedTuple):
    image: Float[np.ndarray, "points points"]
    kernel: Float[np.ndarray, "points taps"]
    output: Float[np.ndarray, "tile_pixels points"]


def tile_height(height: int) -> int:
    return 2 if height <= 2 else 4


def transform_kernel(kernel: Float[Array, "3 3 in out"], height: int) -> Float[Array, "points in out"]:
    """Return the kernel in the form that `convolve` takes, for images of this height."""
    return (_transforms(height).kernel @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


def restore_kernel_gradient(gradient: Float[Array, "points in out"], height: int) -> Float[Array, "3 3 in out"]:
    """The transpose of `transform_kernel`."""
    return (_transforms(height).kernel.T @ gradient.reshape(len(gradient), -1)).reshape(3, 3, *gradient.shape[1:])


def convolve(x: Float[Array, "b h w in"], kernel: Float[Array, "points in out"]) -> Float[Array, "b h w out"]:
    """Convolve with a transformed kernel, at stride 1 and with zero padding."""
    batch, height, width, _ = x.shape
    rows, columns = _tile_counts(height, width)
    products = _transform_image(x) @ kernel
    tiles = _transforms(height).output @ products.reshape(len(products), -1)
    tiles = tiles.reshape(tile_height(height), TILE_WIDTH, batch, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(batch, rows * tile_height(height), columns * TILE_WIDTH, -1)[:, :height, :width]


def kernel_gradient(x: Float[Array, "b h w in"], cotangent: Float[Array, "b h w out"]) -> Float[Array, "points in out"]:
    """Return the gradient of `convolve` with respect to its transformed kernel."""
    _, height, width, channels = cotangent.shape
    tiles = _blocks(cotangent, tile_height(height), *_tile_counts(height, width))
    output = _transforms(height).output
    products = output.T @ tiles.reshape(len(output), -1)
    return jnp.einsum("pti,pto->pio", _transform_image(x), products.reshape(len(products), -1, channels))


def combine(matrix: Float[np.ndarray, "m n"], parts: Sequence[Float[Array, "*shape"]]) -> list[Float[Array, "*shape"]]:
    """Multiply by a small matrix with many zeros, as sums that XLA fuses with what makes the parts."""
    rows = matrix.round(12).astype(np.float32)
    terms = [[weight * part for weight, part in zip(row, parts, strict=True) if weight] for row in rows]
    return [functools.reduce(jnp.add, row) for row in terms]


def overlapping(x: Float[Array, "*shape"], axis: int, tile: int) -> list[Float[Array, "*tiles"]]:
    """Cut an axis into tiles, and return each place of a tile as an array, from one before it to one after it."""
    tiles = -(-x.shape[axis] // tile)
    padding = [(1, (tiles + 1) * tile - 1 - size) if index == axis else (0, 0) for index, size in enumerate(x.shape)]
    blocks = jnp.pad(x, padding).reshape(*x.shape[:axis], tiles + 1, tile, *x.shape[axis + 1 :])
    shifted = [lax.slice_in_dim(blocks, shift, tiles + shift, axis=axis) for shift in (0, 1)]
    return [lax.index_in_dim(shifted[at // tile], at % tile, axis + 1, keepdims=False) for at in range(tile + 2)]


def _transform_image(x: Float[Array, "b h w in"]) -> Float[Array, "points tiles in"]:
    down = tile_height(x.shape[1])
    across = jnp.stack(combine(transforms_1d(TILE_WIDTH, 3).image, overlapping(x, 2, TILE_WIDTH)))
    both = jnp.stack(combine(transforms_1d(down, 3).image, overlapping(across, 2, down)))
    return both.reshape((down + 2) * (TILE_WIDTH + 2), -1, x.shape[-1])


def _tile_counts(height: int, width: int) -> tuple[int, int]:
    return -(-height // tile_height(height)), -(-width // TILE_WIDTH)


def _blocks(x: Float[Array, "b h w c"], down: int, rows: int, columns: int) -> Float[Array, "down 4 b rows columns c"]:
    batch, height, width, channels = x.shape
    padded = jnp.pad(x, ((0, 0), (0, rows * down - height), (0, columns * TILE_WIDTH - width), (0, 0)))
    return padded.reshape(batch, rows, down, columns, TILE_WIDTH, channels).transpose(2, 4, 0, 1, 3, 5)


@functools.cache
def _transforms(height: int) -> _Transforms:
    pairs = zip(transforms_1d(tile_height(height), 3), transforms_1d(TILE_WIDTH, 3), strict=True)
    return _Transforms(*(np.kron(down, across).astype(np.float32) for down, across in pairs))


def transforms_1d(outputs: int, taps: int) -> _Transforms:
    """Toom-Cook multiplication, transposed: evaluate at the points and at infinity, multiply, interpolate."""

    def evaluation(coefficients: int) -> Float[np.ndarray, "points coefficients"]:
        finite = np.vander(np.array(_POINTS[outputs + taps - 2], float), coefficients, increasing=True)
        return np.vstack([finite, np.eye(coefficients)[-1]])

    return _Transforms(np.linalg.inv(evaluation(outputs + taps - 1)).T, evaluation(taps), evaluation(outputs).T)
