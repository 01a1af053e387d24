"""Convolution of a cube by a 4x4x4 kernel, with two planes of zeros before it along each axis and one after.

On a CPU, XLA's 3-D convolution and both its gradients run at a small share of the matmul rate. So there, Winograd's
method along the first axis turns it into seven 2-D convolutions on a quarter of the planes each, and the weight
gradient is a matrix product. GPUs and TPUs keep XLA's own.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from jtrain.nn import winograd
from jtrain.nn.conv import count_chunks, in_float32, sum_over_chunks

SIZE = 4

_TILE = 4
_FORWARD, _BACKWARD = (2, 1), (1, 2)
_TRANSFORMS = winograd.transforms_1d(_TILE, SIZE)

Cubes = Float[Array, "b n n n c"]
Kernel = Float[Array, "4 4 4 in out"]


@jax.custom_vjp
def convolve(x: Cubes, kernel: Kernel) -> Cubes:
    if x.shape[1] % _TILE:
        return _xla_convolve(x, kernel)
    return lax.platform_dependent(x, kernel, cpu=in_float32(_cpu_convolve), default=_xla_convolve)


def _backward(inputs: tuple[Cubes, Kernel], cotangent: Cubes) -> tuple[Cubes, Kernel]:
    if cotangent.shape[1] % _TILE:
        return _xla_gradients(*inputs, cotangent)
    return lax.platform_dependent(*inputs, cotangent, cpu=in_float32(_cpu_gradients), default=_xla_gradients)


convolve.defvjp(lambda x, kernel: (convolve(x, kernel), (x, kernel)), _backward)


def _xla_convolve(x: Cubes, kernel: Kernel) -> Cubes:
    return lax.conv_general_dilated(x, kernel, (1,) * 3, [_FORWARD] * 3, dimension_numbers=("NXYZC", "XYZIO", "NXYZC"))


def _xla_gradients(x: Cubes, kernel: Kernel, cotangent: Cubes) -> tuple[Cubes, Kernel]:
    return jax.vjp(_xla_convolve, x, kernel)[1](cotangent)


def _cpu_convolve(x: Cubes, kernel: Kernel, padding: tuple[int, int] = _FORWARD) -> Cubes:
    side, channels = x.shape[1], kernel.shape[3:]

    def flat(planes: Float[Array, "m n n c"], kernel: Float[Array, "4 4 c out"]) -> Float[Array, "m n n out"]:
        return lax.conv_general_dilated(
            planes, kernel, (1, 1), [padding] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    if channels[0] == 1:
        # One channel is too little work to pay for the transforms. The first axis's taps serve as channels instead.
        planes = jnp.concatenate(_shifts(x, 1, padding), -1).reshape(-1, side, side, SIZE)
        return flat(planes, kernel[:, :, :, 0].transpose(1, 2, 0, 3)).reshape(*x.shape[:-1], -1)
    kernels = jnp.tensordot(_TRANSFORMS.kernel.astype(np.float32), kernel, 1)

    def some(cubes: Cubes) -> Cubes:
        products = jnp.stack([*map(flat, _transform(_input_matrix(side, padding[0]), cubes), kernels)])
        y = _output_matrix(side).T @ products.reshape(len(products) * side // _TILE, -1)
        return y.reshape(side, len(cubes), side, side, -1).swapaxes(0, 1)

    chunks = count_chunks(len(x), x.nbytes * max(channels) / channels[0])
    return lax.map(some, x.reshape(chunks, -1, *x.shape[1:])).reshape(*x.shape[:-1], -1)


def _cpu_gradients(x: Cubes, kernel: Kernel, cotangent: Cubes) -> tuple[Cubes, Kernel]:
    side, channels = x.shape[1], kernel.shape[3:]
    x_gradient = _cpu_convolve(cotangent, kernel[::-1, ::-1, ::-1].swapaxes(3, 4), _BACKWARD)
    chunks = count_chunks(len(x), cotangent.nbytes)

    def by_taps(cubes: Cubes, part: Cubes) -> Float[Array, "taps out"]:
        padded = jnp.pad(cubes[..., 0], [(0, 0), *[_FORWARD] * 3])
        taps = [padded[:, i : i + side, j : j + side, k : k + side] for i, j, k in np.ndindex(kernel.shape[:3])]
        return jnp.stack(taps).reshape(len(taps), -1) @ part.reshape(-1, channels[1])

    if channels[0] == 1:
        return x_gradient, sum_over_chunks(by_taps, x, cotangent, chunks).reshape(kernel.shape)

    def by_points(cubes: Cubes, part: Cubes) -> Float[Array, "points 4*in 4*out"]:
        # Each side takes one axis's taps, so neither is copied more than four times.
        planes = jnp.concatenate(_shifts(_transform(_input_matrix(side, _FORWARD[0]), cubes), 2, _FORWARD), -1)
        others = jnp.concatenate(_shifts(_transform(_output_matrix(side), part), 3, _BACKWARD)[::-1], -1)
        return jnp.einsum("pni,pno->pio", *(y.reshape(len(y), -1, y.shape[-1]) for y in (planes, others)))

    points = sum_over_chunks(by_points, x, cotangent, chunks).reshape(-1, SIZE, channels[0], SIZE, channels[1])
    return x_gradient, jnp.einsum("px,pyizo->xyzio", _TRANSFORMS.kernel.astype(np.float32), points)


def _transform(matrix: Float[np.ndarray, "points*tiles n"], cubes: Cubes) -> Float[Array, "points tiles*b n n c"]:
    side = cubes.shape[1]
    return (matrix @ cubes.swapaxes(0, 1).reshape(side, -1)).reshape(_TILE + SIZE - 1, -1, *cubes.shape[2:])


def _shifts(x: Float[Array, "*shape"], axis: int, padding: tuple[int, int]) -> list[Float[Array, "*shape"]]:
    padded = jnp.pad(x, [padding if other == axis else (0, 0) for other in range(x.ndim)])
    return [lax.slice_in_dim(padded, start, start + x.shape[axis], axis=axis) for start in range(SIZE)]


@functools.cache
def _input_matrix(side: int, before: int) -> Float[np.ndarray, "points*tiles side"]:
    """Pad, cut into tiles and transform each, in one product."""
    places = np.arange(len(_TRANSFORMS.image))[:, None] + np.arange(0, side, _TILE) - before
    return np.tensordot(_TRANSFORMS.image, places[..., None] == np.arange(side), 1).reshape(-1, side).astype(np.float32)


@functools.cache
def _output_matrix(side: int) -> Float[np.ndarray, "points*tiles side"]:
    places = np.arange(_TILE)[:, None] + np.arange(0, side, _TILE)
    matrix = np.tensordot(_TRANSFORMS.output.T, places[..., None] == np.arange(side), 1)
    return matrix.reshape(-1, side).astype(np.float32)
