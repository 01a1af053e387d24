"""The backbone that VietOCR calls resnet50. It is not the ImageNet network of that name."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jtrain.nn.layers.conv import Conv
from jtrain.nn.layers.norm import BatchNorm
from jtrain.nn.layers.pooling import pool
from jtrain.nn.layers.remat import remat_if
from jtrain.nn.layers.vgg import length_mask

FeatureMap = Float[Array, "b h w c"]
Widths = Int[Array, " b"]
"""Each image's width before padding. It is 0 for a padded row of the batch."""

BLOCKS = (1, 2, 5, 3)
"""The number of residual blocks in each stage."""

_PAD_ONE_COLUMN = ((0, 0), (0, 0), (1, 1), (0, 0))


class ConvNorm(nn.Module):
    """A convolution and BatchNorm. The input must be zero past each image's width, and the output is too."""

    features: int
    size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: FeatureMap, widths: Widths, training: bool) -> FeatureMap:
        mask = length_mask(widths, x.shape[2])[:, None]
        x = Conv(self.features, (self.size, self.size), use_bias=False, dtype=self.dtype, name="conv")(x)
        return jnp.where(mask[..., None], BatchNorm(name="norm")(x, mask, training=training), 0)


class Block(nn.Module):
    """A basic residual block of two 3x3 convolutions."""

    features: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: FeatureMap, widths: Widths, training: bool) -> FeatureMap:
        branch = nn.relu(ConvNorm(self.features, 3, self.dtype, name="first")(x, widths, training))
        branch = ConvNorm(self.features, 3, self.dtype, name="second")(branch, widths, training)
        if x.shape[-1] != self.features:
            x = ConvNorm(self.features, 1, self.dtype, name="shortcut")(x, widths, training)
        return nn.relu(x + branch)


class Resnet(nn.Module):
    """Returns the feature map, and each image's unpadded width in it. `features` is the width of the last stages."""

    features: int
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(self, x: FeatureMap, widths: Widths, *, training: bool) -> tuple[FeatureMap, Widths]:
        def layer(x: FeatureMap, features: int, name: str, size: int = 3) -> FeatureMap:
            return nn.relu(ConvNorm(features, size, self.dtype, name=name)(x, widths, training))

        def widened(columns: int) -> Widths:
            return jnp.where(widths > 0, widths + columns, 0)  # A padded row stays out of BatchNorm.

        x = layer(layer(_clear_padding(x, widths), self.features // 16, "stem_0"), self.features // 8, "stem_1")
        apply = remat_if(self.remat and training, lambda block, x, widths: block(x, widths, training))
        for stage, (blocks, divisor) in enumerate(zip(BLOCKS, (4, 2, 1, 1), strict=True)):
            if stage < 2:
                widths = widths // 2
                x = _clear_padding(pool(x, (2, 2), "max"), widths)
            elif stage == 2:
                # Zeros serve as a max-pool's padding, since nothing here is negative.
                x, widths = jnp.pad(pool(x, (2, 1), "max"), _PAD_ONE_COLUMN), widened(1)
                x = jnp.where(x[:, :, :-1] >= x[:, :, 1:], x[:, :, :-1], x[:, :, 1:])
            for index in range(blocks):
                x = apply(Block(self.features // divisor, self.dtype, name=f"block_{stage}_{index}"), x, widths)
            if stage < 3:
                x = layer(x, self.features // divisor, f"after_{stage}")
        widths = widened(1)
        x = layer(_fold_windows(jnp.pad(x, _PAD_ONE_COLUMN), stride=2), self.features, "last_0", size=1)
        widths = widened(-1)
        return layer(_fold_windows(x, stride=1), self.features, "last_1", size=1), widths


def _clear_padding(x: FeatureMap, widths: Widths) -> FeatureMap:
    return jnp.where(length_mask(widths, x.shape[2])[:, None, :, None], x, 0)


def _fold_windows(x: FeatureMap, stride: int) -> Float[Array, "b rows w-1 4*c"]:
    """Fold each 2x2 window into channels, after which a 2x2 convolution is a 1x1 one."""
    rows = x[:, :-1:stride], x[:, 1::stride]
    return jnp.concatenate([part for row in rows for part in (row[:, :, :-1], row[:, :, 1:])], axis=-1)
