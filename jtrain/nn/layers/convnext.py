"""ConvNeXt, without its classifier. The layers have timm's names, dots included."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from jtrain.nn.layers.backbones import Maps, NormedBackbone
from jtrain.nn.layers.conv import DepthwiseConv
from jtrain.nn.layers.remat import remat_if


class Convnext(NormedBackbone):
    """ConvNeXt (Liu et al., 2022). It maps normalised images to maps, whose spatial mean is the network's features.

    `mask` is unused, since no layer spans examples.

    >>> net, images = jtrain.nn.Convnext(width=8, depths=(1, 1)), np.ones((1, 32, 32, 3))
    >>> maps, variables = jax.eval_shape(lambda key: net.init_with_output(key, images), jax.random.key(0))
    >>> maps.shape
    (1, 4, 4, 16)
    """

    depths: tuple[int, ...] = (3, 3, 9, 3)
    """The blocks in each stage. Each stage has twice the channels of the one before."""

    @nn.compact
    def __call__(self, x: Maps, mask: Bool[Array, " b"] | None = None, *, training: bool = False) -> Maps:
        def block(net: Convnext, x: Maps, name: str, share: float) -> Maps:
            width = x.shape[-1]
            branch = DepthwiseConv((7, 7), dtype=net.dtype, name=f"{name}.conv_dw")(x)
            branch = net.mlp(net.layer_norm(branch, f"{name}.norm"), f"{name}.mlp", 4 * width)
            branch *= net.param(f"{name}.gamma", nn.initializers.constant(1e-6), (width,))
            return x + net.drop(branch, f"{name}.drop", share, training)

        x = self.layer_norm(self.project_patches(x, "stem.0", self.width, 4), "stem.1")
        apply = remat_if(self.remat, block, static=(2, 3))
        for stage, depth in enumerate(self.depths):
            if stage:
                x = self.layer_norm(x, f"stages.{stage}.downsample.0")
                x = self.project_patches(x, f"stages.{stage}.downsample.1", self.width << stage, 2)
            for index in range(depth):
                share = (sum(self.depths[:stage]) + index) / max(sum(self.depths) - 1, 1)
                x = apply(self, x, f"stages.{stage}.blocks.{index}", share)
        return _PooledNorm(self.epsilon, name="head.norm")(x)


class _PooledNorm(nn.Module):
    """The LayerNorm of the maps' spatial mean, applied to each cell, so that the cells can show where a class is."""

    epsilon: float

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        centred = x - x.mean(-1, keepdims=True)
        variance = jnp.square(centred.mean((1, 2), keepdims=True)).mean(-1, keepdims=True)
        return centred * lax.rsqrt(variance + self.epsilon) * scale + bias
