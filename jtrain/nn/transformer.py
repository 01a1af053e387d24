"""Transformer encoder and decoder stacks, with a key-value cache for decoding."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jtrain.nn.dropout import Dropout
from jtrain.nn.norm import EPSILON
from jtrain.nn.remat import remat_if


@dataclasses.dataclass(frozen=True)
class TransformerSpec:
    """What every layer of a stack shares. With `norm_first` off, the layers are PyTorch's defaults."""

    features: int
    heads: int
    feedforward: int
    dropout: float
    norm_first: bool = False
    dtype: DTypeLike = jnp.float32
    remat: bool = False
    epsilon: float = EPSILON

    def dense(self, features: int, name: str | None = None) -> nn.Dense:
        return nn.Dense(features, dtype=self.dtype, kernel_init=nn.initializers.xavier_uniform(), name=name)

    def layer_norm(self, name: str | None = None) -> nn.LayerNorm:
        return nn.LayerNorm(epsilon=self.epsilon, dtype=self.dtype, name=name)


class KeysValues(NamedTuple):
    keys: Float[Array, "b heads s depth"]
    values: Float[Array, "b heads s depth"]


def position_code(positions: Int[Array, "*shape"], features: int) -> Float[Array, "*shape features"]:
    """Sines in the even channels and cosines in the odd ones, at wavelengths up to 10,000."""
    angles = positions[..., None] * (10000.0 ** (-np.arange(0, features, 2) / features)).astype(np.float32)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, features)


def scale_and_place(x: Float[Array, "b t d"], positions: Int[Array, " t"]) -> Float[Array, "b t d"]:
    features = x.shape[-1]
    return x * features**0.5 + position_code(positions, features).astype(x.dtype)


class Attention(nn.Module):
    spec: TransformerSpec

    def setup(self) -> None:
        self.query, self.key, self.value, self.output = (self.spec.dense(self.spec.features) for _ in range(4))
        self.dropout = Dropout(self.spec.dropout)

    def project(self, source: Float[Array, "b s d"]) -> KeysValues:
        return KeysValues(self._split_heads(self.key(source)), self._split_heads(self.value(source)))

    def __call__(
        self,
        x: Float[Array, "b t d"],
        source: KeysValues,
        visible: Bool[Array, "#b #t s"],
        centres: Float[Array, "#b t"] | None = None,
        *,
        training: bool,
    ) -> Float[Array, "b t d"]:
        """With `centres`, scores fall with the distance from there: in the first head by 1, in each next by half."""
        queries = self._split_heads(self.query(x))
        scores = jnp.einsum("bhtd,bhsd->bhts", queries * queries.shape[-1] ** -0.5, source.keys)
        if centres is not None:
            distances = jnp.abs(jnp.arange(scores.shape[-1]) - centres[:, None, :, None])
            scores -= distances * 0.5 ** jnp.arange(self.spec.heads)[:, None, None]
        # A finite floor keeps a row with nothing to see (a padded example) free of NaN.
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores.astype(jnp.float32), -1e30)).astype(x.dtype)
        self.sow("intermediates", "weights", weights)
        mixed = jnp.einsum("bhts,bhsd->bhtd", self.dropout(weights, training=training), source.values)
        return self.output(mixed.swapaxes(1, 2).reshape(x.shape))

    def _split_heads(self, x: Float[Array, "b s d"]) -> Float[Array, "b heads s depth"]:
        return x.reshape(*x.shape[:2], self.spec.heads, -1).swapaxes(1, 2)


class Residual(nn.Module):
    """The norm, dropout and skip connection around one branch of a layer."""

    spec: TransformerSpec

    def setup(self) -> None:
        self.norm = self.spec.layer_norm()
        self.dropout = Dropout(self.spec.dropout)

    def enter(self, x: Float[Array, "b t d"]) -> Float[Array, "b t d"]:
        return self.norm(x) if self.spec.norm_first else x

    def leave(self, x: Float[Array, "b t d"], branch: Float[Array, "b t d"], training: bool) -> Float[Array, "b t d"]:
        x = x + self.dropout(branch, training=training)
        return x if self.spec.norm_first else self.norm(x)


class FeedForward(nn.Module):
    spec: TransformerSpec

    @nn.compact
    def __call__(self, x: Float[Array, "b t d"], *, training: bool) -> Float[Array, "b t d"]:
        residual = Residual(self.spec, name="residual")
        hidden = nn.relu(self.spec.dense(self.spec.feedforward, "expand")(residual.enter(x)))
        hidden = Dropout(self.spec.dropout)(hidden, training=training)
        return residual.leave(x, self.spec.dense(self.spec.features, "contract")(hidden), training)


class EncoderLayer(nn.Module):
    spec: TransformerSpec

    @nn.compact
    def __call__(self, x: Float[Array, "b s d"], mask: Bool[Array, "b s"], *, training: bool) -> Float[Array, "b s d"]:
        attention, residual = Attention(self.spec, name="self_attention"), Residual(self.spec, name="self_residual")
        inner = residual.enter(x)
        x = residual.leave(x, attention(inner, attention.project(inner), mask[:, None], training=training), training)
        return FeedForward(self.spec, name="feedforward")(x, training=training)


class Encoder(nn.Module):
    spec: TransformerSpec
    depth: int

    @nn.compact
    def __call__(self, x: Float[Array, "b s d"], mask: Bool[Array, "b s"], *, training: bool) -> Float[Array, "b s d"]:
        apply = remat_if(self.spec.remat and training, lambda layer, x: layer(x, mask, training=training))
        for index in range(self.depth):
            x = apply(EncoderLayer(self.spec, name=f"layers_{index}"), x)
        return self.spec.layer_norm("norm")(x)


class Memory(NamedTuple):
    """The encoder's output, projected once for each decoder layer."""

    layers: tuple[KeysValues, ...]
    mask: Bool[Array, "b s"]


class DecoderLayer(nn.Module):
    spec: TransformerSpec

    def setup(self) -> None:
        self.self_attention, self.cross_attention = Attention(self.spec), Attention(self.spec)
        self.self_residual, self.cross_residual = Residual(self.spec), Residual(self.spec)
        self.feedforward = FeedForward(self.spec)

    def __call__(
        self,
        x: Float[Array, "b t d"],
        positions: Int[Array, " t"],
        source: KeysValues,
        source_mask: Bool[Array, "b s"],
        cache: KeysValues | None,
        centres: Float[Array, "b t"] | None,
        *,
        training: bool,
    ) -> tuple[Float[Array, "b t d"], KeysValues]:
        inner = self.self_residual.enter(x)
        seen = self.self_attention.project(inner)
        if cache is not None:
            seen = jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, positions[0], 2), cache, seen
            )
        causal = jnp.arange(seen.keys.shape[2]) <= positions[None, :, None]
        here = None if centres is None else positions[None].astype(jnp.float32)
        x = self.self_residual.leave(x, self.self_attention(inner, seen, causal, here, training=training), training)
        inner = self.cross_residual.enter(x)
        read = self.cross_attention(inner, source, source_mask[:, None], centres, training=training)
        return self.feedforward(self.cross_residual.leave(x, read, training), training=training), seen


class Decoder(nn.Module):
    spec: TransformerSpec
    depth: int
    final_norm: bool = True

    def setup(self) -> None:
        self.layers = [DecoderLayer(self.spec) for _ in range(self.depth)]
        self.norm = self.spec.layer_norm()

    def remember(self, encoded: Float[Array, "b s d"], mask: Bool[Array, "b s"]) -> Memory:
        return Memory(tuple(layer.cross_attention.project(encoded) for layer in self.layers), mask)

    def empty_cache(self, rows: int, length: int) -> tuple[KeysValues, ...]:
        zeros = jnp.zeros((rows, self.spec.heads, length, self.spec.features // self.spec.heads), self.spec.dtype)
        return (KeysValues(zeros, zeros),) * self.depth

    def __call__(
        self,
        x: Float[Array, "b t d"],
        positions: Int[Array, " t"],
        memory: Memory,
        cache: tuple[KeysValues, ...] | None = None,
        centres: Float[Array, "b t"] | None = None,
        *,
        training: bool,
    ) -> tuple[Float[Array, "b t d"], tuple[KeysValues, ...]]:
        """Decode consecutive `positions`. Those before them, if any, are read from `cache`, which comes back longer.

        With `centres`, each position favours the memory around its centre, and the positions just before it.
        """
        apply = remat_if(self.spec.remat and training, lambda layer, *inputs: layer(*inputs, training=training))
        new_cache = []
        for index, (layer, source) in enumerate(zip(self.layers, memory.layers, strict=True)):
            x, seen = apply(layer, x, positions, source, memory.mask, cache[index] if cache else None, centres)
            new_cache.append(seen)
        return self.norm(x) if self.final_norm else x, tuple(new_cache)
