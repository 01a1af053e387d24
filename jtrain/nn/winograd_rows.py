"""3x3 convolution by Winograd's method down the image only: four rows from six 1x3 convolutions, not twelve.

It saves half the multiplications where `winograd` saves three quarters, but its transforms cost far less, so it is the
faster of the two on layers with few channels.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jtrain.nn.winograd import combine, overlapping, transforms_1d

ROWS = 4
_IMAGE, _KERNEL, _OUTPUT = (matrix.round(12).astype(np.float32) for matrix in transforms_1d(ROWS, 3))

Points = list[Float[Array, "b tiles w c"]]


def convolve(x: Float[Array, "b h w in"], kernel: Float[Array, "3 3 in out"]) -> Float[Array, "b h w out"]:
    """Convolve at stride 1, with zero padding."""
    if 2 * kernel.shape[3] <= kernel.shape[2]:
        # The method's transpose, which leaves the dearer transform to the side with fewer channels.
        like = jax.ShapeDtypeStruct((*x.shape[:-1], kernel.shape[3]), x.dtype)
        return jax.linear_transpose(_with_neighbours, like)(_along_rows(_without_neighbours(x), kernel[::-1]))[0]
    y = jnp.stack(combine(_OUTPUT, _along_rows(_with_neighbours(x), kernel)), axis=2)
    return y.reshape(len(x), -1, *y.shape[3:])[:, : x.shape[1]]


def kernel_gradient(x: Float[Array, "b h w in"], cotangent: Float[Array, "b h w out"]) -> Float[Array, "3 3 in out"]:
    """For a layer with few outputs: only the cotangent is copied for each tap."""
    width, (inputs, outputs) = x.shape[2], (x.shape[3], cotangent.shape[3])
    padded = jnp.pad(jnp.stack(_with_neighbours(cotangent)), ((0, 0),) * 3 + ((1, 1), (0, 0)))
    taps = jnp.concatenate([padded[..., 2 - tap : 2 - tap + width, :] for tap in range(3)], axis=-1)
    points = jnp.stack(_without_neighbours(x)).reshape(len(taps), -1, inputs)
    products = jnp.einsum("pnt,pni->pti", taps.reshape(len(taps), -1, 3 * outputs), points)
    return jnp.tensordot(_KERNEL.T[::-1], products, 1).reshape(3, 3, outputs, inputs).swapaxes(2, 3)


def _along_rows(points: Points, kernel: Float[Array, "3 3 in out"]) -> Points:
    kernels = jnp.tensordot(_KERNEL, kernel, 1)[:, None]
    layout = "NHWC", "HWIO", "NHWC"
    return [
        lax.conv_general_dilated(point, taps, (1, 1), "SAME", dimension_numbers=layout)
        for point, taps in zip(points, kernels, strict=True)
    ]


def _with_neighbours(x: Float[Array, "b h w c"]) -> Points:
    return combine(_IMAGE, overlapping(x, 1, ROWS))


def _without_neighbours(x: Float[Array, "b h w c"]) -> Points:
    tiles = jnp.pad(x, ((0, 0), (0, -x.shape[1] % ROWS), (0, 0), (0, 0))).reshape(len(x), -1, ROWS, *x.shape[2:])
    return combine(_OUTPUT.T, [tiles[:, :, row] for row in range(ROWS)])
