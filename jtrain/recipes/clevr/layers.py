"""What the module network and the baselines share."""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, UInt8

from jtrain.data.vocabulary import PAD
from jtrain.errors import InputError
from jtrain.nn.conv import Conv
from jtrain.nn.dropout import Dropout
from jtrain.nn.norm import BatchNorm
from jtrain.nn.pooling import pool
from jtrain.nn.recurrent import Lstm, LstmState

Maps = Float[Array, "b h w c"]
Rows = Bool[Array, " b"]
"""False on a batch's padding."""

_PATCH = 4


class TextSpec(NamedTuple):
    embedding: int
    hidden: int
    layers: int
    dropout: float


class ClassifierSpec(NamedTuple):
    projection: int
    pool: int
    hidden: Sequence[int]
    norm: bool
    dropout: float


class EyeSpec(NamedTuple):
    channels: Sequence[int]
    tower: bool


class MaskSpec(NamedTuple):
    size: Sequence[int]
    widths: Sequence[int]


class Reader(nn.Module):
    """Embeds tokens and runs a stack of LSTMs over them, optionally with a `code` beside every token."""

    tokens: int
    spec: TextSpec
    code_size: int = 0
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        spec = self.spec
        self.embed = nn.Embed(self.tokens, spec.embedding, self.dtype, embedding_init=nn.initializers.normal(1))
        inputs = [self.code_size + spec.embedding, *[spec.hidden] * (spec.layers - 1)]
        self.lstm = [Lstm(size, spec.hidden, self.dtype) for size in inputs]
        self.dropout = Dropout(spec.dropout)

    def __call__(
        self, ids: Int[Array, "b t"], code: Float[Array, "b c"] | None, training: bool
    ) -> Float[Array, "t b d"]:
        x = self.lstm[0].read_table(self.embed.embedding, ids.T, code)
        for lstm in self.lstm[1:]:
            x = lstm(self.dropout(x, training=training))
        return x

    def summarise(self, ids: Int[Array, "b t"], training: bool) -> Float[Array, "b d"]:
        """Return the output at each row's last token."""
        return self(ids, None, training)[(ids != PAD).sum(1) - 1, jnp.arange(len(ids))]

    def blank(self, rows: int) -> list[LstmState]:
        return [lstm.blank(rows) for lstm in self.lstm]

    def step(
        self, ids: Int[Array, " b"], code: Float[Array, "b c"], states: list[LstmState], training: bool
    ) -> list[LstmState]:
        x, advanced = jnp.concatenate([code, self.embed(ids)], -1), []
        for depth, (lstm, state) in enumerate(zip(self.lstm, states, strict=True)):
            advanced.append(lstm.step(self.dropout(x, training=training and depth > 0), state))
            x = advanced[-1][0]
        return advanced


class Eye(nn.Module):
    """Learns features from pixels, in place of a fixed ResNet's."""

    spec: EyeSpec
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: UInt8[Array, "b height width 3"], real: Rows, training: bool) -> Maps:
        def layer(x: Maps, name: str, channels: int, size: int, stride: int = 1) -> Maps:
            x = Conv(channels, (size, size), False, self.dtype, stride, name=f"conv_{name}")(x)
            return nn.relu(BatchNorm(name=f"norm_{name}")(x, real[:, None, None], training=training))

        x = _fold(images, _PATCH).astype(self.dtype) / 64 - 2
        x = layer(x, "0", self.spec.channels[0], 1)
        for index, channels in enumerate(self.spec.channels[1:], 1):
            if not self.spec.tower:
                x = layer(x, str(index), channels, 3, 2 if index == 1 else 1)
                continue
            # As in the tower of Eslami et al. (2018), a narrow 3x3 branch runs beside each patchwise layer.
            side = 2 if index == 1 else 1
            branch = layer(x, f"{index}_narrow", -(-channels // 4), 3)
            branch = (
                layer(_fold(branch, 2), f"{index}_wide", channels, 1)
                if side > 1
                else layer(branch, f"{index}_wide", channels, 3)
            )
            x = layer(_fold(x, side), str(index), channels, 1) + branch
        return x


def _fold(x: Maps, side: int) -> Maps:
    """Make each square of cells one cell, so that a 1x1 layer is a convolution whose stride is its size."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % side), (0, -x.shape[2] % side), (0, 0)])
    rows, height, width, _ = x.shape
    x = x.reshape(rows, height // side, side, width // side, -1).swapaxes(2, 3)
    return x.reshape(*x.shape[:3], -1)


class MaskHead(nn.Module):
    """From a module's output to two scores for each pixel. The second is for being referred to."""

    spec: MaskSpec
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Maps) -> Float[Array, "b height width 2"]:
        first, second = (Conv(x.shape[-1], dtype=self.dtype, name=name) for name in ("first", "second"))
        x = nn.relu(x + second(nn.relu(first(x))))
        for index, width in enumerate(self.spec.widths):
            x = nn.relu(nn.Dense(width, dtype=self.dtype, name=f"dense_{index}")(x))
            if not index:
                x = jax.image.resize(x, (len(x), *self.spec.size, width), "bilinear", antialias=False)
        return nn.Dense(2, dtype=self.dtype, name="output")(x).astype(jnp.float32)


class Summary(nn.Module):
    """From maps to one vector."""

    spec: ClassifierSpec
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Maps, real: Rows, training: bool) -> Float[Array, "b d"]:
        if self.spec.projection:
            x = nn.Dense(self.spec.projection, dtype=self.dtype, name="projection")(x)
            x = nn.relu(BatchNorm(name="norm")(x, real[:, None, None], training=training) if self.spec.norm else x)
        if self.spec.pool > min(x.shape[1:3]):
            raise InputError(f"model.classifier.pool is larger than the maps, which are {x.shape[1]} x {x.shape[2]}.")
        return jnp.moveaxis(pool(x, (self.spec.pool,) * 2, "max"), -1, 1).reshape(len(x), -1)


class Mlp(nn.Module):
    answers: int
    spec: ClassifierSpec
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "b d"], real: Rows, training: bool) -> Float[Array, "b answers"]:
        for index, width in enumerate(self.spec.hidden):
            x = nn.Dense(width, dtype=self.dtype, name=f"dense_{index}")(x)
            x = BatchNorm(name=f"norm_{index}")(x, real, training=training) if self.spec.norm else x
            x = Dropout(self.spec.dropout)(nn.relu(x), training=training)
        return nn.Dense(self.answers, dtype=self.dtype, name="output")(x).astype(jnp.float32)


def uniform(fan_in: int) -> nn.initializers.Initializer:
    """PyTorch's start for a layer's weight and bias. It makes a residual block nearly the identity."""
    return lambda key, shape, *_: jax.random.uniform(key, shape, minval=-1) * fan_in**-0.5
