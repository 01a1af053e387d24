"""2-D convolution that picks the fastest method on a CPU from the layer's shape. GPUs and TPUs use XLA's.

On a CPU, 3x3 layers with enough channels use Winograd's method, and the gradients that XLA computes slowly are written
as matrix products.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jtrain.nn.cpu_kernels import winograd, winograd_rows
from jtrain.nn.cpu_kernels.chunks import CHUNK_BYTES, count_chunks, split_batch, sum_over_chunks
from jtrain.nn.cpu_kernels.gradients import call_with_gradient
from jtrain.nn.cpu_kernels.winograd import LAYOUT_2D, in_float32

_MIN_WINOGRAD_CHANNELS = 128
_MIN_ROW_CHANNELS = 32
# `winograd_rows` has six convolutions to compile, which is not worth it for a smaller layer.
_MIN_ROW_PRODUCTS = 2**24
# XLA's kernel gradient has the batch as its innermost loop, and takes twice as long on a single image.
_MIN_BATCH_FOR_XLA = 3

Inputs = Float[Array, "b h w in"]
Kernel = Float[Array, "kh kw in out"]
Outputs = Float[Array, "b rows columns out"]


def subsample(x: Inputs, stride: int) -> Float[Array, "b rows columns in"]:
    """Return `x[:, ::stride, ::stride]`. Written that way, it would compile to a gather instead of a slice."""
    return x if stride == 1 else lax.slice(x, (0,) * 4, x.shape, (1, stride, stride, 1))


def window_slices(x: Inputs, window: tuple[int, int], stride: int) -> list[Float[Array, "b rows columns in"]]:
    """Slide a window over zero-padded images. Return one array for each position in the window, in row-major order."""
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (window[0] // 2,) * 2, (window[1] // 2,) * 2, (0, 0)))
    offsets = ((i, j) for i in range(window[0]) for j in range(window[1]))
    return [subsample(padded[:, i : i + height, j : j + width], stride) for i, j in offsets]


def patches(x: Inputs, height: int, width: int, stride: int) -> Float[Array, "b*rows*columns height*width*in"]:
    """Return each output pixel's input patch as a row (im2col), which makes a convolution one matrix product."""
    return jnp.concatenate(window_slices(x, (height, width), stride), axis=-1).reshape(-1, height * width * x.shape[-1])


def convolve(x: Inputs, kernel: Kernel, stride: int = 1) -> Outputs:
    """Return what `xla_convolve` does, up to rounding, by the fastest method for the platform and the shapes."""

    def forward(x: Inputs, kernel: Kernel) -> tuple[Outputs, tuple[Inputs, Kernel]]:
        return _convolve(x, kernel, stride), (x, kernel)

    return call_with_gradient(forward, functools.partial(_convolve_bwd, stride), x, kernel)


# Jitted so that layers of the same shape are traced only once.
@functools.partial(jax.jit, static_argnums=2)
def _convolve(x: Inputs, kernel: Kernel, stride: int) -> Outputs:
    cpu, xla = (functools.partial(method, stride=stride) for method in (_cpu_convolve, xla_convolve))
    return lax.platform_dependent(x, kernel, cpu=in_float32(cpu), default=xla)


@functools.partial(jax.jit, static_argnums=0)
def _convolve_bwd(stride: int, inputs: tuple[Inputs, Kernel], cotangent: Outputs) -> tuple[Inputs, Kernel]:
    cpu, xla = (functools.partial(gradients, stride=stride) for gradients in (_cpu_gradients, _xla_gradients))
    cuda = functools.partial(_cuda_gradients, stride=stride)
    return lax.platform_dependent(*inputs, cotangent, cpu=in_float32(cpu), cuda=cuda, default=xla)


def xla_convolve(x: Inputs, kernel: Kernel, stride: int = 1) -> Outputs:
    """Cross-correlate with a kernel of odd size, after padding each side with `size // 2` zeros."""
    padding = [(size // 2, size // 2) for size in kernel.shape[:2]]
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=LAYOUT_2D)


def _xla_gradients(x: Inputs, kernel: Kernel, cotangent: Outputs, stride: int) -> tuple[Inputs, Kernel]:
    return jax.vjp(functools.partial(xla_convolve, stride=stride), x, kernel)[1](cotangent)


def _cuda_gradients(x: Inputs, kernel: Kernel, cotangent: Outputs, stride: int) -> tuple[Inputs, Kernel]:
    """In cuDNN's layout, the kernel's gradient makes XLA copy the optimiser's state. Flattening ends that."""
    x_gradient, kernel_gradient = _xla_gradients(x, kernel, cotangent, stride)
    return x_gradient, lax.optimization_barrier(kernel_gradient.ravel()).reshape(kernel.shape)


def _cpu_convolve(x: Inputs, kernel: Kernel, stride: int = 1) -> Outputs:
    height, width, _, features = kernel.shape
    if x.shape[1] * x.shape[2] < height * width:
        # XLA would swap the image and the kernel, which gives a layout that is slow inside a loop.
        y = patches(x, height, width, stride) @ kernel.reshape(-1, features)
        return y.reshape(*subsample(x, stride).shape[:-1], features)
    if stride > 1:
        return xla_convolve(x, kernel, stride)
    if _suits_winograd_rows(x, kernel) and min(kernel.shape[2:]) < 2 * _MIN_WINOGRAD_CHANNELS:
        return winograd_rows.convolve(x, kernel)
    if not _suits_winograd(x, kernel):
        return xla_convolve(x, kernel)
    transformed = winograd.transform_kernel(kernel, x.shape[1])
    chunks = _count_winograd_chunks(x, kernel)
    if chunks == 1:
        return winograd.convolve(x, transformed)
    y = lax.map(lambda images: winograd.convolve(images, transformed), split_batch(x, chunks))
    return y.reshape(-1, *y.shape[2:])


def _cpu_gradients(x: Inputs, kernel: Kernel, cotangent: Outputs, stride: int) -> tuple[Inputs, Kernel]:
    im2col = functools.partial(patches, height=kernel.shape[0], width=kernel.shape[1], stride=stride)
    features = kernel.shape[-1]
    if stride == 1:
        x_gradient = _cpu_convolve(cotangent, kernel[::-1, ::-1].swapaxes(2, 3))
    else:
        # Inside a loop, such as the one over micro-batches, XLA's own takes up to eight times as long.
        col2im = jax.linear_transpose(im2col, x)
        (x_gradient,) = col2im(cotangent.reshape(-1, features) @ kernel.reshape(-1, features).T)

    if stride == 1 and _suits_winograd_rows(x, kernel) and 2 * features <= kernel.shape[2]:
        chunks = count_chunks(len(x), 1.5 * x.nbytes)
        return x_gradient, sum_over_chunks(winograd_rows.kernel_gradient, x, cotangent, chunks)
    if stride == 1 and _suits_winograd(x, kernel):
        transformed = sum_over_chunks(winograd.kernel_gradient, x, cotangent, _count_winograd_chunks(x, kernel))
        return x_gradient, winograd.restore_kernel_gradient(transformed, x.shape[1])
    if len(x) >= _MIN_BATCH_FOR_XLA:
        return x_gradient, _kernel_gradient(x, cotangent, kernel.shape[:2], stride)

    def im2col_gradient(x: Inputs, cotangent: Outputs) -> Float[Array, "kh*kw*in out"]:
        return im2col(x).T @ cotangent.reshape(-1, features)

    chunks = count_chunks(len(x), x.nbytes * kernel.shape[0] * kernel.shape[1] / stride**2)
    return x_gradient, sum_over_chunks(im2col_gradient, x, cotangent, chunks).reshape(kernel.shape)


def _kernel_gradient(x: Inputs, cotangent: Outputs, window: tuple[int, ...], stride: int) -> Kernel:
    """Convolve the inputs with the cotangent, in the only layout that XLA has a fast kernel for.

    The automatic gradient has another layout. XLA converts that, but not inside a loop, such as the one over
    micro-batches, where it then runs ten times slower.
    """
    padding = [
        (size // 2, (outputs - 1) * stride + size - size // 2 - inputs)
        for size, inputs, outputs in zip(window, x.shape[1:3], cotangent.shape[1:3], strict=True)
    ]
    gradient = lax.conv_general_dilated(
        x.swapaxes(0, 3), cotangent.transpose(1, 2, 0, 3), (1, 1), padding, None, (stride, stride), LAYOUT_2D
    )
    return gradient.transpose(1, 2, 0, 3)


def _suits_winograd(x: Inputs, kernel: Kernel) -> bool:
    # Transforming the image pays off only with enough channels, and transforming the kernel only with enough pixels.
    channels = min(kernel.shape[2:])
    pixels = x.size // x.shape[-1]
    return kernel.shape[:2] == (3, 3) and x.shape[1] > 1 and _MIN_WINOGRAD_CHANNELS <= channels <= pixels


def _suits_winograd_rows(x: Inputs, kernel: Kernel) -> bool:
    is_wide = min(kernel.shape[2:]) >= _MIN_ROW_CHANNELS and max(kernel.shape[2:]) >= 2 * _MIN_ROW_CHANNELS
    is_large = x.size * kernel.shape[3] >= _MIN_ROW_PRODUCTS and x.shape[1] >= winograd_rows.TILE_HEIGHT
    return kernel.shape[:2] == (3, 3) and is_wide and is_large


def _count_winograd_chunks(x: Inputs, kernel: Kernel) -> int:
    if 4 * kernel.nbytes > CHUNK_BYTES // 2:
        return 1  # The transformed kernel is large, and each chunk would read all of it again.
    growth = 36 / 16  # A 4x4 tile is transformed to 6x6 points.
    return count_chunks(len(x), x.nbytes // x.shape[-1] * max(kernel.shape[2:]) * growth)
