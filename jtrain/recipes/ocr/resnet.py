"""The backbone that VietOCR calls resnet50. It is not the ImageNet network of that name."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jtrain.nn.conv import Conv
from jtrain.nn.norm import BatchNorm
from jtrain.nn.pooling import pool
from jtrain.nn.remat import remat_if
from jtrain.nn.vgg import length_mask

BLOCKS = (1, 2, 5, 3)
STRIDES = (32, 4)
"""The pixels, down and across, that it needs for one cell of its output."""

_ONE_COLUMN_EACH_SIDE = ((0, 0), (0, 0), (1, 1), (0, 0))


class ConvNorm(nn.Module):
    """A convolution and BatchNorm. It takes and gives zeros past each image's width."""

    features: int
    size: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "b h w in"], widths: Int[Array, " b"], training: bool
    ) -> Float[Array, "b h w c"]:
        mask = length_mask(widths, x.shape[2])[:, None]
        x = Conv(self.features, (self.size, self.size), use_bias=False, dtype=self.dtype, name="conv")(x)
        return jnp.where(mask[..., None], BatchNorm(name="norm")(x, mask, training=training), 0)


class Block(nn.Module):
    features: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "b h w in"], widths: Int[Array, " b"], training: bool
    ) -> Float[Array, "b h w c"]:
        branch = nn.relu(ConvNorm(self.features, 3, self.dtype, name="first")(x, widths, training))
        branch = ConvNorm(self.features, 3, self.dtype, name="second")(branch, widths, training)
        if x.shape[-1] != self.features:
            x = ConvNorm(self.features, 1, self.dtype, name="shortcut")(x, widths, training)
        return nn.relu(x + branch)


class Resnet(nn.Module):
    features: int
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "b h w 3"], widths: Int[Array, " b"], *, training: bool
    ) -> tuple[Float[Array, "b rows columns c"], Int[Array, " b"]]:
        def layer(x: Float[Array, "b h w in"], features: int, name: str, size: int = 3) -> Float[Array, "b h w c"]:
            return nn.relu(ConvNorm(features, size, self.dtype, name=name)(x, widths, training))

        def widened(columns: int) -> Int[Array, " b"]:
            return jnp.where(widths > 0, widths + columns, 0)  # A padded row stays out of BatchNorm.

        x = layer(layer(_clear_padding(x, widths), self.features // 16, "stem_0"), self.features // 8, "stem_1")
        apply = remat_if(self.remat and training, lambda block, x, widths: block(x, widths, training))
        for stage, (blocks, divisor) in enumerate(zip(BLOCKS, (4, 2, 1, 1), strict=True)):
            if stage < 2:
                widths = widths // 2
                x = _clear_padding(pool(x, (2, 2), "max"), widths)
            elif stage == 2:
                # Zeros serve as a max-pool's padding, since nothing here is negative.
                x, widths = jnp.pad(pool(x, (2, 1), "max"), _ONE_COLUMN_EACH_SIDE), widened(1)
                x = jnp.where(x[:, :, :-1] >= x[:, :, 1:], x[:, :, :-1], x[:, :, 1:])
            for index in range(blocks):
                x = apply(Block(self.features // divisor, self.dtype, name=f"block_{stage}_{index}"), x, widths)
            if stage < 3:
                x = layer(x, self.features // divisor, f"after_{stage}")
        widths = widened(1)
        x = layer(_squares(jnp.pad(x, _ONE_COLUMN_EACH_SIDE), down=2), self.features, "last_0", size=1)
        widths = widened(-1)
        return layer(_squares(x, down=1), self.features, "last_1", size=1), widths


def _clear_padding(x: Float[Array, "b h w c"], widths: Int[Array, " b"]) -> Float[Array, "b h w c"]:
    return jnp.where(length_mask(widths, x.shape[2])[:, None, :, None], x, 0)


def _squares(x: Float[Array, "b h w c"], down: int) -> Float[Array, "b rows w-1 4*c"]:
    """Fold each 2x2 window into channels, after which a 2x2 convolution is a 1x1 one."""
    rows = x[:, :-1:down], x[:, 1::down]
    return jnp.concatenate([part for row in rows for part in (row[:, :, :-1], row[:, :, 1:])], axis=-1)
