"""The two audio encoders. Padding is zeroed before every convolution, so a padded clip gives what it gives alone."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jtrain.nn.conv import Conv
from jtrain.nn.dropout import Dropout
from jtrain.nn.norm import BatchNorm
from jtrain.nn.pooling import pool
from jtrain.nn.recurrent import Gru, both_ways
from jtrain.nn.remat import remat_if
from jtrain.nn.vgg import length_mask

Maps = Float[Array, "b time mels c"]


class Heard(NamedTuple):
    steps: Float[Array, "b s d"]
    mask: Bool[Array, "b s"]
    pooled: Float[Array, "b d"]


class Encoder(nn.Module):
    channels: Sequence[int]
    pools: Sequence[Sequence[int]]
    dropout: float
    hidden: int
    dtype: DTypeLike = jnp.float32
    remat: bool = False
    masked: bool = True
    """Off, padding leaks into the steps as it does in the original. That serves only to compare with it."""

    def _visible(self, lengths: Int[Array, " b"], size: int) -> Bool[Array, "b size"]:
        return length_mask(lengths, size) | (not self.masked)

    def _conv(self, x: Maps, mask: Bool[Array, "b time"], channels: int, name: str) -> Maps:
        return Conv(channels, use_bias=False, dtype=self.dtype, name=name)(jnp.where(mask[..., None, None], x, 0))


class Crnn(Encoder):
    """Layers of BatchNorm, convolution and leaky ReLU, one in the first stage and two in the others; then a biGRU."""

    @property
    def features(self) -> int:
        return 2 * self.hidden

    @nn.compact
    def __call__(self, frames: Float[Array, "b time mels"], lengths: Int[Array, " b"], *, training: bool) -> Heard:
        def layer(module: Crnn, x: Maps, mask: Bool[Array, "b time"], channels: int, name: str) -> Maps:
            x = BatchNorm(name=f"norm_{name}")(x, mask[..., None], training=training)
            return nn.leaky_relu(module._conv(x, mask, channels, f"conv_{name}"), 0.1)

        x = frames[..., None]
        for stage, (channels, window) in enumerate(zip(self.channels, self.pools, strict=True)):
            mask = self._visible(lengths, x.shape[1])
            for index in range(2 if stage else 1):
                x = remat_if(self.remat, layer, static=(3, 4))(self, x, mask, channels, f"{stage}_{index}")
            x, lengths = _pool_by_fourth_power(x, window), lengths // window[0]
        x = Dropout(self.dropout)(x, training=training).swapaxes(2, 3).reshape(*x.shape[:2], -1)
        mask = self._visible(lengths, x.shape[1])
        forward, backward = (Gru(x.shape[-1], self.hidden, self.dtype, name=name) for name in ("forward", "backward"))
        steps, mask = both_ways(forward, backward, x, mask)[0], length_mask(lengths, x.shape[1])
        return Heard(steps, mask, _mean(steps, mask))


class Cnn10(Encoder):
    """Stages of two layers of convolution, BatchNorm and ReLU, after a BatchNorm over the bands (Kong et al., 2020)."""

    @property
    def features(self) -> int:
        return self.channels[-1]

    @nn.compact
    def __call__(self, frames: Float[Array, "b time mels"], lengths: Int[Array, " b"], *, training: bool) -> Heard:
        def layer(module: Cnn10, x: Maps, mask: Bool[Array, "b time"], channels: int, name: str) -> Maps:
            x = module._conv(x, mask, channels, f"conv_{name}")
            return nn.relu(BatchNorm(name=f"norm_{name}")(x, mask[..., None], training=training))

        x = BatchNorm(name="norm_bands")(frames, self._visible(lengths, frames.shape[1]), training=training)[..., None]
        for stage, (channels, window) in enumerate(zip(self.channels, self.pools, strict=True)):
            mask = self._visible(lengths, x.shape[1])
            for index in range(2):
                x = remat_if(self.remat, layer, static=(3, 4))(self, x, mask, channels, f"{stage}_{index}")
            x, lengths = Dropout(self.dropout)(pool(x, window, "mean"), training=training), lengths // window[0]
        steps, mask = x.mean(2), length_mask(lengths, x.shape[1])
        # After a ReLU nothing is below 0, so zeroed padding cannot be the maximum.
        real = jnp.where(mask[..., None], steps, 0)
        summary = _mean(steps, mask) + jnp.take_along_axis(real, real.argmax(1, keepdims=True), 1)[:, 0]
        summary = Dropout(0.5 if self.dropout else 0)(summary, training=training)
        return Heard(steps, mask, nn.Dense(self.features, dtype=self.dtype, name="summary")(summary))


def _pool_by_fourth_power(x: Maps, window: Sequence[int]) -> Maps:
    total = pool(jnp.square(jnp.square(x.astype(jnp.float32))), window, "mean") * (window[0] * window[1])
    # The root's slope is infinite at 0, which zeroed padding reaches.
    return jnp.sqrt(jnp.sqrt(jnp.maximum(total, 1e-30))).astype(x.dtype)


def _mean(steps: Float[Array, "b s d"], mask: Bool[Array, "b s"]) -> Float[Array, "b d"]:
    total = jnp.where(mask[..., None], steps, 0).sum(1, jnp.float32)
    return (total / jnp.maximum(mask.sum(1, keepdims=True), 1)).astype(steps.dtype)
