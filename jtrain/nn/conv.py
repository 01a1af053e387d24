"""Convolution that is fast on a CPU too. GPUs and TPUs keep XLA's own.

On a CPU, 3x3 layers with enough channels use Winograd's method, and the gradients that XLA is slow at are matrix
products.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jtrain.nn import winograd, winograd_rows

# Temporaries above this size fall out of the last-level cache, so the batch is then taken a few images at a time.
_CHUNK_BYTES = 12 * 2**20
_MIN_WINOGRAD_CHANNELS = 128
_MIN_ROW_CHANNELS = 32
# Winograd's method by rows is six convolutions to compile, which a smaller layer does not repay.
_MIN_ROW_PRODUCTS = 2**24
# XLA's weight gradient multiplies over the batch innermost, and is ten times slower on a single image.
_FEWEST_IMAGES_FOR_XLA = 6


class Conv(nn.Module):
    """A convolution of odd size, with half its size in zeros on both sides. At a stride, that is not XLA's SAME."""

    features: int
    size: tuple[int, int] = (3, 3)
    use_bias: bool = True
    dtype: DTypeLike = jnp.float32
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "b h w in"]) -> Float[Array, "b rows columns out"]:
        initialise = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        kernel = self.param("kernel", initialise, (*self.size, x.shape[-1], self.features)).astype(self.dtype)
        # An exported program has no known sizes by which to choose a method, and may run on any device.
        is_exported = any(map(jax.export.is_symbolic_dim, x.shape))
        if self.size == (1, 1):
            y = (jnp.matmul if is_exported else mix_channels)(every(x.astype(self.dtype), self.stride), kernel[0, 0])
        else:
            y = (_xla_convolve if is_exported else convolve)(x.astype(self.dtype), kernel, self.stride)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype)
        return y


def every(x: Float[Array, "b h w c"], stride: int) -> Float[Array, "b rows columns c"]:
    """Take every `stride`-th row and column. Python's slices with a step would become a gather."""
    return x if stride == 1 else lax.slice(x, (0,) * 4, x.shape, (1, stride, stride, 1))


@jax.custom_vjp
def mix_channels(x: Float[Array, "*b in"], kernel: Float[Array, "in out"]) -> Float[Array, "*b out"]:
    return x @ kernel


def _mixing_gradients(
    inputs: tuple[Float[Array, "*b in"], Float[Array, "in out"]], cotangent: Float[Array, "*b out"]
) -> tuple[Float[Array, "*b in"], Float[Array, "in out"]]:
    """Left to itself, XLA transposes the cotangent, and computes it all over again in that slow order."""
    x, kernel = inputs
    return cotangent @ kernel.T, x.reshape(-1, x.shape[-1]).T @ cotangent.reshape(-1, cotangent.shape[-1])


mix_channels.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _mixing_gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(
    x: Float[Array, "b h w in"], kernel: Float[Array, "kh kw in out"], stride: int = 1
) -> Float[Array, "b rows columns out"]:
    """Cross-correlate with a kernel of odd size, with zero padding."""
    return _forward(x, kernel, stride)


# Jitted, so that layers of one shape are traced once.
@functools.partial(jax.jit, static_argnums=2)
def _forward(
    x: Float[Array, "b h w in"], kernel: Float[Array, "kh kw in out"], stride: int
) -> Float[Array, "b rows columns out"]:
    xla = functools.partial(_xla_convolve, stride=stride)
    return lax.platform_dependent(x, kernel, cpu=in_float32(_cpu_convolve if stride == 1 else xla), default=xla)


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    stride: int,
    inputs: tuple[Float[Array, "b h w in"], Float[Array, "kh kw in out"]],
    cotangent: Float[Array, "b rows columns out"],
) -> tuple[Float[Array, "b h w in"], Float[Array, "kh kw in out"]]:
    cpu, xla = (functools.partial(gradients, stride=stride) for gradients in (_cpu_gradients, _xla_gradients))
    return lax.platform_dependent(*inputs, cotangent, cpu=in_float32(cpu), default=xla)


convolve.defvjp(lambda x, kernel, stride: (_forward(x, kernel, stride), (x, kernel)), _backward)


def _xla_convolve(
    x: Float[Array, "b h w in"], kernel: Float[Array, "kh kw in out"], stride: int = 1
) -> Float[Array, "b rows columns out"]:
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _xla_gradients(
    x: Float[Array, "b h w in"],
    kernel: Float[Array, "kh kw in out"],
    cotangent: Float[Array, "b rows columns out"],
    stride: int,
) -> tuple[Float[Array, "b h w in"], Float[Array, "kh kw in out"]]:
    return jax.vjp(functools.partial(_xla_convolve, stride=stride), x, kernel)[1](cotangent)


def _cpu_convolve(x: Float[Array, "b h w in"], kernel: Float[Array, "kh kw in out"]) -> Float[Array, "b h w out"]:
    if _suits_rows(x, kernel) and min(kernel.shape[2:]) < 2 * _MIN_WINOGRAD_CHANNELS:
        return winograd_rows.convolve(x, kernel)
    if not _suits_winograd(x, kernel):
        return _xla_convolve(x, kernel)
    transformed = winograd.transform_kernel(kernel, x.shape[1])
    chunks = _winograd_chunks(x, kernel)
    if chunks == 1:
        return winograd.convolve(x, transformed)
    y = lax.map(lambda images: winograd.convolve(images, transformed), _split(x, chunks))
    return y.reshape(-1, *y.shape[2:])


def _cpu_gradients(
    x: Float[Array, "b h w in"],
    kernel: Float[Array, "kh kw in out"],
    cotangent: Float[Array, "b rows columns out"],
    stride: int,
) -> tuple[Float[Array, "b h w in"], Float[Array, "kh kw in out"]]:
    unfold = functools.partial(patches, down=kernel.shape[0], across=kernel.shape[1], stride=stride)
    if stride == 1:
        x_gradient = _cpu_convolve(cotangent, kernel[::-1, ::-1].swapaxes(2, 3))
    else:
        # XLA would convolve over a cotangent that is mostly inserted zeros.
        channels = kernel.shape[-1]
        (x_gradient,) = jax.linear_transpose(unfold, x)(
            cotangent.reshape(-1, channels) @ kernel.reshape(-1, channels).T
        )
    if stride == 1 and _suits_winograd(x, kernel):
        transformed = sum_over_chunks(winograd.kernel_gradient, x, cotangent, _winograd_chunks(x, kernel))
        return x_gradient, winograd.restore_kernel_gradient(transformed, x.shape[1])

    if stride == 1 and _suits_rows(x, kernel) and 2 * kernel.shape[3] <= kernel.shape[2]:
        chunks = count_chunks(len(x), 1.5 * x.nbytes)
        return x_gradient, sum_over_chunks(winograd_rows.kernel_gradient, x, cotangent, chunks)
    if len(x) >= _FEWEST_IMAGES_FOR_XLA:
        return x_gradient, _xla_gradients(x, kernel, cotangent, stride)[1]

    def patch_product(images: Float[Array, "n h w in"], part: Float[Array, "n h w out"]) -> Float[Array, "taps out"]:
        return unfold(images).T @ part.reshape(-1, part.shape[-1])

    chunks = count_chunks(len(x), x.nbytes * kernel.shape[0] * kernel.shape[1] / stride**2)
    return x_gradient, sum_over_chunks(patch_product, x, cotangent, chunks).reshape(kernel.shape)


def patches(x: Float[Array, "b h w in"], down: int, across: int, stride: int) -> Float[Array, "pixels taps"]:
    _, height, width, channels = x.shape
    padded = jnp.pad(x, ((0, 0), (down // 2,) * 2, (across // 2,) * 2, (0, 0)))
    shifted = [every(padded[:, i : i + height, j : j + width], stride) for i in range(down) for j in range(across)]
    return jnp.concatenate(shifted, axis=-1).reshape(-1, down * across * channels)


def _suits_winograd(x: Float[Array, "b h w in"], kernel: Float[Array, "kh kw in out"]) -> bool:
    # The transforms are pure overhead: the image's needs enough channels to pay for it, the kernel's enough pixels.
    channels = min(kernel.shape[2:])
    pixels = x.size // x.shape[-1]
    return kernel.shape[:2] == (3, 3) and x.shape[1] > 1 and _MIN_WINOGRAD_CHANNELS <= channels <= pixels


def _suits_rows(x: Float[Array, "b h w in"], kernel: Float[Array, "kh kw in out"]) -> bool:
    is_wide = min(kernel.shape[2:]) >= _MIN_ROW_CHANNELS and max(kernel.shape[2:]) >= 2 * _MIN_ROW_CHANNELS
    is_large = x.size * kernel.shape[3] >= _MIN_ROW_PRODUCTS and x.shape[1] >= winograd_rows.ROWS
    return kernel.shape[:2] == (3, 3) and is_wide and is_large


def _winograd_chunks(x: Float[Array, "b h w in"], kernel: Float[Array, "kh kw in out"]) -> int:
    if 4 * kernel.nbytes > _CHUNK_BYTES // 2:
        return 1  # Each chunk would read the whole transformed kernel again.
    growth = 36 / 16
    return count_chunks(len(x), x.nbytes // x.shape[-1] * max(kernel.shape[2:]) * growth)


def count_chunks(images: int, temporary_bytes: float) -> int:
    """Return the fewest equal parts of a batch whose temporaries fit the cache."""
    return next((n for n in range(1, images) if images % n == 0 and temporary_bytes <= n * _CHUNK_BYTES), images)


def _split(x: Float[Array, "b *image"], chunks: int) -> Float[Array, "chunks n *image"]:
    return x.reshape(chunks, -1, *x.shape[1:])


def sum_over_chunks(
    function: Callable[[Array, Array], Array],
    x: Float[Array, "b h w in"],
    cotangent: Float[Array, "b h w out"],
    chunks: int,
) -> Float[Array, "..."]:
    if chunks == 1:
        return function(x, cotangent)
    zeros = jnp.zeros_like(jax.eval_shape(function, x, cotangent))
    parts = _split(x, chunks), _split(cotangent, chunks)
    return lax.scan(lambda total, part: (total + function(*part), None), zeros, parts)[0]


def in_float32(function: Callable) -> Callable:
    """Winograd's transforms cancel large terms, which bfloat16 cannot carry; a CPU gains nothing from it anyway."""

    def widened(*arrays: Float[Array, "..."]) -> object:
        results = function(*(array.astype(jnp.float32) for array in arrays))
        return jax.tree.map(lambda result: result.astype(arrays[0].dtype), results)

    return widened
