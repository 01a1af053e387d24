"""The 2-D convolution layers, and the functions for models that hold their own kernels."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jtrain.nn.cpu_kernels.conv2d import convolve, patches, subsample, window_slices, xla_convolve
from jtrain.nn.cpu_kernels.depthwise import depthwise_convolve
from jtrain.nn.cpu_kernels.linear import add_bias, project

__all__ = ["Conv", "DepthwiseConv", "convolve", "patches", "window_slices"]


class Conv(nn.Module):
    """A 2-D convolution with a kernel of odd size and He initialisation.

    Each side is padded with `size // 2` zeros, as is usual in PyTorch. At a stride above 1, XLA's "SAME" padding
    gives a different result.

    >>> conv, images = jtrain.nn.Conv(8, stride=2), np.ones((1, 6, 6, 3))
    >>> maps, variables = jax.eval_shape(conv.init_with_output, jax.random.key(0), images)
    >>> maps.shape
    (1, 3, 3, 8)
    """

    features: int
    size: tuple[int, int] = (3, 3)
    use_bias: bool = True
    dtype: DTypeLike = jnp.float32
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "b h w in"]) -> Float[Array, "b rows columns out"]:
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        kernel = self.param("kernel", he_normal, (*self.size, x.shape[-1], self.features)).astype(self.dtype)
        x = x.astype(self.dtype)
        # The CPU kernels choose a method from the sizes, which an exported program does not know.
        is_exported = any(map(jax.export.is_symbolic_dim, x.shape))
        if self.size == (1, 1):
            if self.stride > 1:
                # XLA's GPU compiler aborts when it fuses a strided slice into a Triton product.
                x = lax.optimization_barrier(subsample(x, self.stride))
            y = (jnp.matmul if is_exported else project)(x, kernel[0, 0])
        else:
            y = (xla_convolve if is_exported else convolve)(x, kernel, self.stride)
        if self.use_bias:
            y = add_bias(y, self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype))
        return y


class DepthwiseConv(nn.Module):
    """A convolution of each channel with its own kernel of odd size, padded as `Conv` is, and with a bias.

    >>> conv, images = jtrain.nn.DepthwiseConv((3, 3), strides=(2, 1)), np.ones((1, 6, 6, 8))
    >>> maps, variables = jax.eval_shape(conv.init_with_output, jax.random.key(0), images)
    >>> maps.shape
    (1, 3, 6, 8)
    """

    size: tuple[int, int] = (3, 3)
    strides: tuple[int, int] = (1, 1)
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b h w c"]) -> Float[Array, "b rows columns c"]:
        channels = x.shape[-1]
        normal = nn.initializers.normal((self.size[0] * self.size[1]) ** -0.5)
        kernel = self.param("kernel", normal, (*self.size, channels)).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (channels,)).astype(self.dtype)
        return depthwise_convolve(x.astype(self.dtype), kernel, self.strides) + bias
