"""3x3 convolution by Winograd's method along the height only.

Four output rows take six 1x3 convolutions instead of twelve. That saves half the multiplications, where `winograd`
saves three quarters. But the transforms cost far less, so this is the faster of the two on layers with few channels.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jtrain.nn.cpu_kernels.winograd import LAYOUT_2D, overlapping_tiles, sparse_matmul, transforms_1d

TILE_HEIGHT = 4
_IMAGE, _KERNEL, _OUTPUT = (matrix.round(12).astype(np.float32) for matrix in transforms_1d(TILE_HEIGHT, 3))

Points = list[Float[Array, "b tiles w c"]]
"""Transformed images: one array for each of the six interpolation points."""


def convolve(x: Float[Array, "b h w in"], kernel: Float[Array, "3 3 in out"]) -> Float[Array, "b h w out"]:
    """Convolve at stride 1, with zero padding."""
    if 2 * kernel.shape[3] <= kernel.shape[2]:
        # The input transform costs more than the output transform. Transposing the method swaps the two, so that the
        # costly one is applied to the side with fewer channels.
        output_shape = jax.ShapeDtypeStruct((*x.shape[:-1], kernel.shape[3]), x.dtype)
        points = _convolve_rows(_transposed_output_transform(x), kernel[::-1])
        return jax.linear_transpose(_input_transform, output_shape)(points)[0]
    y = jnp.stack(sparse_matmul(_OUTPUT, _convolve_rows(_input_transform(x), kernel)), axis=2)
    return y.reshape(len(x), -1, *y.shape[3:])[:, : x.shape[1]]


def kernel_gradient(x: Float[Array, "b h w in"], cotangent: Float[Array, "b h w out"]) -> Float[Array, "3 3 in out"]:
    """Return the gradient of `convolve` with respect to its kernel.

    Only the cotangent is copied for each tap, so this suits layers with fewer output than input channels.
    """
    width, (inputs, outputs) = x.shape[2], (x.shape[3], cotangent.shape[3])
    padded = jnp.pad(jnp.stack(_input_transform(cotangent)), ((0, 0),) * 3 + ((1, 1), (0, 0)))
    taps = jnp.concatenate([padded[..., 2 - tap : 2 - tap + width, :] for tap in range(3)], axis=-1)
    points = jnp.stack(_transposed_output_transform(x)).reshape(len(taps), -1, inputs)
    products = jnp.einsum("pnt,pni->pti", taps.reshape(len(taps), -1, 3 * outputs), points)
    return jnp.tensordot(_KERNEL.T[::-1], products, 1).reshape(3, 3, outputs, inputs).swapaxes(2, 3)


def _convolve_rows(points: Points, kernel: Float[Array, "3 3 in out"]) -> Points:
    kernels = jnp.tensordot(_KERNEL, kernel, 1)[:, None]
    return [
        lax.conv_general_dilated(point, taps, (1, 1), "SAME", dimension_numbers=LAYOUT_2D)
        for point, taps in zip(points, kernels, strict=True)
    ]


def _input_transform(x: Float[Array, "b h w c"]) -> Points:
    return sparse_matmul(_IMAGE, overlapping_tiles(x, 1, TILE_HEIGHT))


def _transposed_output_transform(x: Float[Array, "b h w c"]) -> Points:
    tiles = jnp.pad(x, ((0, 0), (0, -x.shape[1] % TILE_HEIGHT), (0, 0), (0, 0))).reshape(
        len(x), -1, TILE_HEIGHT, *x.shape[2:]
    )
    return sparse_matmul(_OUTPUT.T, [tiles[:, :, row] for row in range(TILE_HEIGHT)])
