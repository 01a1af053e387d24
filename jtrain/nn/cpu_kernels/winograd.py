"""3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), as three matrix products.

A 4x4 tile of outputs takes 36 multiplications for each pair of channels, where the direct sum takes 144.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

TILE_WIDTH = 4
LAYOUT_2D = "NHWC", "HWIO", "NHWC"
"""The axes of a 2-D convolution's input, kernel and output."""

# The interpolation points, keyed by how many are needed. Using 2 and -1/2 instead of the textbook 2 and -2 gives the
# transforms smaller entries, and so less rounding error.
_POINTS = {3: (0, 1, -1), 5: (0, 1, -1, 2, -0.5), 6: (0, 1, -1, 2, -0.5, 0.5)}


class _Transforms(NamedTuple):
    """The paper's matrices B^T, G and A^T. A tile's outputs are `output @ ((image @ pixels) * (kernel @ taps))`."""

    image: Float[np.ndarray, "points points"]
    kernel: Float[np.ndarray, "points taps"]
    output: Float[np.ndarray, "tile_pixels points"]


def _tile_height(height: int) -> int:
    return 2 if height <= 2 else 4


def transform_kernel(kernel: Float[Array, "3 3 in out"], height: int) -> Float[Array, "points in out"]:
    """Return the kernel in the form that `convolve` takes, for images of this height."""
    return (_transforms(height).kernel @ kernel.reshape(9, -1)).reshape(-1, *kernel.shape[2:])


def restore_kernel_gradient(gradient: Float[Array, "points in out"], height: int) -> Float[Array, "3 3 in out"]:
    """Turn the gradient of a transformed kernel into that of the 3x3 kernel: the transpose of `transform_kernel`."""
    return (_transforms(height).kernel.T @ gradient.reshape(len(gradient), -1)).reshape(3, 3, *gradient.shape[1:])


def convolve(x: Float[Array, "b h w in"], kernel: Float[Array, "points in out"]) -> Float[Array, "b h w out"]:
    """Convolve with a transformed kernel, at stride 1 and with zero padding."""
    batch, height, width, _ = x.shape
    rows, columns = _tile_counts(height, width)
    products = _transform_image(x) @ kernel
    tiles = _transforms(height).output @ products.reshape(len(products), -1)
    tiles = tiles.reshape(_tile_height(height), TILE_WIDTH, batch, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return tiles.reshape(batch, rows * _tile_height(height), columns * TILE_WIDTH, -1)[:, :height, :width]


def kernel_gradient(x: Float[Array, "b h w in"], cotangent: Float[Array, "b h w out"]) -> Float[Array, "points in out"]:
    """Return the gradient of `convolve` with respect to its transformed kernel."""
    _, height, _, channels = cotangent.shape
    output = _transforms(height).output
    products = output.T @ _output_tiles(cotangent).reshape(len(output), -1)
    return jnp.einsum("pti,pto->pio", _transform_image(x), products.reshape(len(products), -1, channels))


def sparse_matmul(matrix: Float[np.ndarray, "m n"], parts: Sequence[Float[Array, "*s"]]) -> list[Float[Array, "*s"]]:
    """Return `matrix @ parts` for a small, sparse matrix, as sums that XLA fuses with the code that makes `parts`."""
    rows = matrix.round(12).astype(np.float32)
    terms = [[weight * part for weight, part in zip(row, parts, strict=True) if weight] for row in rows]
    return [functools.reduce(jnp.add, row) for row in terms]


def overlapping_tiles(x: Float[Array, "*shape"], axis: int, tile: int) -> list[Float[Array, "*tiles"]]:
    """Cut an axis into tiles, each with one more element on either side, and zeros past the ends.

    The result has one array for each of the `tile + 2` offsets in a tile. Its `axis` counts the tiles.
    """
    tiles = -(-x.shape[axis] // tile)
    padding = [(1, (tiles + 1) * tile - 1 - size) if index == axis else (0, 0) for index, size in enumerate(x.shape)]
    blocks = jnp.pad(x, padding).reshape(*x.shape[:axis], tiles + 1, tile, *x.shape[axis + 1 :])
    shifted = [lax.slice_in_dim(blocks, shift, tiles + shift, axis=axis) for shift in (0, 1)]
    return [
        lax.index_in_dim(shifted[offset // tile], offset % tile, axis + 1, keepdims=False) for offset in range(tile + 2)
    ]


def _transform_image(x: Float[Array, "b h w in"]) -> Float[Array, "points tiles in"]:
    tile_height = _tile_height(x.shape[1])
    along_width = jnp.stack(sparse_matmul(transforms_1d(TILE_WIDTH, 3).image, overlapping_tiles(x, 2, TILE_WIDTH)))
    along_both = jnp.stack(
        sparse_matmul(transforms_1d(tile_height, 3).image, overlapping_tiles(along_width, 2, tile_height))
    )
    return along_both.reshape((tile_height + 2) * (TILE_WIDTH + 2), -1, x.shape[-1])


def _tile_counts(height: int, width: int) -> tuple[int, int]:
    return -(-height // _tile_height(height)), -(-width // TILE_WIDTH)


def _output_tiles(x: Float[Array, "b h w c"]) -> Float[Array, "tile_height tile_width b rows columns c"]:
    batch, height, width, channels = x.shape
    tile_height, (rows, columns) = _tile_height(height), _tile_counts(height, width)
    padded = jnp.pad(x, ((0, 0), (0, rows * tile_height - height), (0, columns * TILE_WIDTH - width), (0, 0)))
    return padded.reshape(batch, rows, tile_height, columns, TILE_WIDTH, channels).transpose(2, 4, 0, 1, 3, 5)


@functools.cache
def _transforms(height: int) -> _Transforms:
    pairs = zip(transforms_1d(_tile_height(height), 3), transforms_1d(TILE_WIDTH, 3), strict=True)
    return _Transforms(*(np.kron(vertical, horizontal).astype(np.float32) for vertical, horizontal in pairs))


def transforms_1d(outputs: int, taps: int) -> _Transforms:
    """Return the transforms of F(outputs, taps), which computes `outputs` values of a 1-D convolution.

    This is the transpose of Toom-Cook multiplication: evaluate at the points and at infinity, multiply, interpolate.
    """

    def vandermonde(coefficients: int) -> Float[np.ndarray, "points coefficients"]:
        finite = np.vander(np.array(_POINTS[outputs + taps - 2], float), coefficients, increasing=True)
        return np.vstack([finite, np.eye(coefficients)[-1]])

    return _Transforms(np.linalg.inv(vandermonde(outputs + taps - 1)).T, vandermonde(taps), vandermonde(outputs).T)


def in_float32(function: Callable) -> Callable:
    """Wrap a function of arrays so that it computes in float32 and returns the dtype of its first argument.

    Winograd's transforms subtract large terms, for which bfloat16 has too few digits. It is no faster on a CPU anyway.
    """

    def wrapped(*arrays: Float[Array, "..."]) -> object:
        results = function(*(array.astype(jnp.float32) for array in arrays))
        return jax.tree.map(lambda result: result.astype(arrays[0].dtype), results)

    return wrapped
