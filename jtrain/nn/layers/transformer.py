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

from jtrain.nn.layers.dense import Dense
from jtrain.nn.layers.dropout import Dropout
from jtrain.nn.layers.norm import EPSILON
from jtrain.nn.layers.remat import remat_if

Hidden = Float[Array, "b t d"]
Centres = Float[Array, "#b t"] | None
"""Optionally, the source position that each query should attend around."""


@dataclasses.dataclass(frozen=True)
class TransformerSpec:
    """The hyperparameters that all layers of a stack share. `norm_first` selects pre-norm instead of post-norm.

    >>> spec = jtrain.nn.TransformerSpec(features=256, heads=4, feedforward=1024, dropout=0.1, norm_first=True)
    >>> jtrain.nn.Encoder(spec, depth=6).spec.heads
    4
    """

    features: int
    heads: int
    feedforward: int
    dropout: float = 0.0
    norm_first: bool = False
    dtype: DTypeLike = jnp.float32
    remat: bool = False
    epsilon: float = EPSILON

    def dense(self, features: int, name: str | None = None) -> nn.Dense:
        # At a transformer's sizes ours gains only in bfloat16, and it takes longer to trace.
        layer = Dense if jnp.dtype(self.dtype) == jnp.bfloat16 else nn.Dense
        return layer(features, dtype=self.dtype, kernel_init=nn.initializers.xavier_uniform(), name=name)

    def layer_norm(self, name: str | None = None) -> nn.LayerNorm:
        return nn.LayerNorm(epsilon=self.epsilon, dtype=self.dtype, name=name)


class KeysValues(NamedTuple):
    """A sequence's attention keys and values, split into heads."""

    keys: Float[Array, "b heads s depth"]
    values: Float[Array, "b heads s depth"]


def position_encoding(positions: Int[Array, "*shape"], features: int) -> Float[Array, "*shape features"]:
    """Return the sinusoidal encoding of Vaswani et al. (2017): sines in the even channels, cosines in the odd."""
    angles = positions[..., None] * (10000.0 ** (-np.arange(0, features, 2) / features)).astype(np.float32)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, features)


def add_position_encoding(x: Hidden, positions: Int[Array, "*b t"]) -> Hidden:
    """Scale embeddings by the square root of their size, and add the sinusoidal position encoding.

    >>> print(jax.jit(jtrain.nn.add_position_encoding)(np.ones((1, 1, 4)), np.arange(1)))
    [[[2. 3. 2. 3.]]]
    """
    features = x.shape[-1]
    return x * features**0.5 + position_encoding(positions, features).astype(x.dtype)


class Attention(nn.Module):
    """Multi-head attention. `project` computes the keys and values separately, so that a decoder can cache them."""

    spec: TransformerSpec

    def setup(self) -> None:
        self.query, self.key, self.value, self.output = (self.spec.dense(self.spec.features) for _ in range(4))
        self.dropout = Dropout(self.spec.dropout)

    def project(self, source: Float[Array, "b s d"]) -> KeysValues:
        return KeysValues(self._split_heads(self.key(source)), self._split_heads(self.value(source)))

    def __call__(
        self, x: Hidden, source: KeysValues, mask: Bool[Array, "#b #t s"], centres: Centres = None, *, training: bool
    ) -> Hidden:
        """Attend from `x` to the positions of `source` where `mask` is True.

        `centres` gives each query a source position to favour. Scores are then lowered in proportion to the distance
        from it, as in ALiBi. The slope is 1 in the first head, and halves with each further head.
        """
        queries = self._split_heads(self.query(x))
        scores = jnp.einsum("bhtd,bhsd->bhts", queries * queries.shape[-1] ** -0.5, source.keys)
        if centres is not None:
            distances = jnp.abs(jnp.arange(scores.shape[-1]) - centres[:, None, :, None])
            scores -= distances * 0.5 ** jnp.arange(self.spec.heads)[:, None, None]
        # With -inf, a fully masked row (a padded example) would give NaN.
        weights = jax.nn.softmax(jnp.where(mask[:, None], scores.astype(jnp.float32), -1e30)).astype(x.dtype)
        self.sow("intermediates", "weights", weights)
        context = jnp.einsum("bhts,bhsd->bhtd", self.dropout(weights, training=training), source.values)
        return self.output(context.swapaxes(1, 2).reshape(x.shape))

    def _split_heads(self, x: Float[Array, "b s d"]) -> Float[Array, "b heads s depth"]:
        return x.reshape(*x.shape[:2], self.spec.heads, -1).swapaxes(1, 2)


class Residual(nn.Module):
    """The layer norm, dropout and skip connection around a sublayer: `add_and_norm(x, sublayer(pre_norm(x)))`.

    Only one of the two methods normalises, depending on `spec.norm_first`.
    """

    spec: TransformerSpec

    def setup(self) -> None:
        self.norm = self.spec.layer_norm()
        self.dropout = Dropout(self.spec.dropout)

    def pre_norm(self, x: Hidden) -> Hidden:
        return self.norm(x) if self.spec.norm_first else x

    def add_and_norm(self, x: Hidden, branch: Hidden, training: bool) -> Hidden:
        x = x + self.dropout(branch, training=training)
        return x if self.spec.norm_first else self.norm(x)


class FeedForward(nn.Module):
    """The position-wise feed-forward sublayer, with its residual connection."""

    spec: TransformerSpec

    @nn.compact
    def __call__(self, x: Hidden, *, training: bool) -> Hidden:
        residual = Residual(self.spec, name="residual")
        hidden = nn.relu(self.spec.dense(self.spec.feedforward, "expand")(residual.pre_norm(x)))
        hidden = Dropout(self.spec.dropout)(hidden, training=training)
        return residual.add_and_norm(x, self.spec.dense(self.spec.features, "contract")(hidden), training)


class EncoderLayer(nn.Module):
    """Self-attention, then the feed-forward sublayer."""

    spec: TransformerSpec
    causal: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "b s d"], mask: Bool[Array, "b s"], *, training: bool) -> Float[Array, "b s d"]:
        attention, residual = Attention(self.spec, name="self_attention"), Residual(self.spec, name="self_residual")
        inner = residual.pre_norm(x)
        visible = mask[:, None]
        if self.causal:
            visible = visible & jnp.tri(x.shape[1], dtype=bool)
        attended = attention(inner, attention.project(inner), visible, training=training)
        x = residual.add_and_norm(x, attended, training)
        return FeedForward(self.spec, name="feedforward")(x, training=training)


class Encoder(nn.Module):
    """A stack of `depth` encoder layers and a final layer norm.

    With `causal`, a position attends to none after it, which makes this the body of a language model.

    >>> encoder = jtrain.nn.Encoder(jtrain.nn.TransformerSpec(8, heads=2, feedforward=16), depth=1, causal=True)
    >>> x, mask = jnp.ones((2, 5, 8)), np.ones((2, 5), bool)
    >>> run = lambda key: encoder.init_with_output(key, x, mask, training=False)
    >>> y, variables = jax.eval_shape(run, jax.random.key(0))
    >>> y.shape
    (2, 5, 8)
    """

    spec: TransformerSpec
    depth: int
    causal: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "b s d"], mask: Bool[Array, "b s"], *, training: bool) -> Float[Array, "b s d"]:
        apply = remat_if(self.spec.remat and training, lambda layer, x: layer(x, mask, training=training))
        for index in range(self.depth):
            x = apply(EncoderLayer(self.spec, self.causal, name=f"layers_{index}"), x)
        return self.spec.layer_norm("norm")(x)


class Memory(NamedTuple):
    """The encoder's output as keys and values for each decoder layer, and its mask."""

    layers: tuple[KeysValues, ...]
    mask: Bool[Array, "b s"]


class Segments(NamedTuple):
    """For rows that hold several sequences side by side, the sequence that each position is in."""

    targets: Int[Array, "b t"]
    source: Int[Array, "b s"]


class DecoderLayer(nn.Module):
    """Causal self-attention, attention over the encoder's output, then the feed-forward sublayer."""

    spec: TransformerSpec

    def setup(self) -> None:
        self.self_attention, self.cross_attention = Attention(self.spec), Attention(self.spec)
        self.self_residual, self.cross_residual = Residual(self.spec), Residual(self.spec)
        self.feedforward = FeedForward(self.spec)

    def __call__(
        self,
        x: Hidden,
        positions: Int[Array, " t"],
        source: KeysValues,
        source_mask: Bool[Array, "b s"],
        cache: KeysValues | None,
        centres: Centres,
        segments: Segments | None,
        *,
        training: bool,
    ) -> tuple[Hidden, KeysValues]:
        inner = self.self_residual.pre_norm(x)
        keys_values = self.self_attention.project(inner)
        if cache is not None:
            keys_values = jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, positions[0], 2), cache, keys_values
            )
        causal = jnp.arange(keys_values.keys.shape[2]) <= positions[None, :, None]
        cross_mask = source_mask[:, None]
        if segments is not None:
            causal &= segments.targets[:, :, None] == segments.targets[:, None]
            cross_mask &= segments.targets[:, :, None] == segments.source[:, None]
        self_centres = None if centres is None else positions[None].astype(jnp.float32)
        attended = self.self_attention(inner, keys_values, causal, self_centres, training=training)
        x = self.self_residual.add_and_norm(x, attended, training)
        # A beam's rows share one row of the source. Each is one more query to it, so the source is not copied.
        inner = self.cross_residual.pre_norm(x).reshape(source_mask.shape[0], -1, x.shape[-1])
        centres = None if centres is None else jnp.broadcast_to(centres, x.shape[:2]).reshape(inner.shape[:2])
        attended = self.cross_attention(inner, source, cross_mask, centres, training=training).reshape(x.shape)
        return self.feedforward(self.cross_residual.add_and_norm(x, attended, training), training=training), keys_values


class Decoder(nn.Module):
    """A stack of `depth` decoder layers, which attend to an encoder's output.

    For teacher forcing, call it once on all positions. To decode step by step, start from `empty_cache` and pass each
    call the cache that the previous one returned.

    >>> decoder = jtrain.nn.Decoder(jtrain.nn.TransformerSpec(8, heads=2, feedforward=16), depth=1)
    >>> def decode(decoder):
    ...     memory = decoder.project_memory(np.ones((2, 7, 8)), mask=np.ones((2, 7), bool))
    ...     return decoder(jnp.ones((2, 5, 8)), np.arange(5), memory, training=False)
    >>> run = lambda key: decoder.init_with_output(key, method=decode)
    >>> (y, cache), variables = jax.eval_shape(run, jax.random.key(0))
    >>> y.shape
    (2, 5, 8)
    """

    spec: TransformerSpec
    depth: int
    final_norm: bool = True

    def setup(self) -> None:
        self.layers = [DecoderLayer(self.spec) for _ in range(self.depth)]
        self.norm = self.spec.layer_norm()

    def project_memory(self, encoded: Float[Array, "b s d"], mask: Bool[Array, "b s"]) -> Memory:
        """Compute every layer's keys and values from the encoder's output. They are the same at every step."""
        return Memory(tuple(layer.cross_attention.project(encoded) for layer in self.layers), mask)

    def empty_cache(self, rows: int, length: int) -> tuple[KeysValues, ...]:
        """Return a key-value cache with room for `length` positions."""
        zeros = jnp.zeros((rows, self.spec.heads, length, self.spec.features // self.spec.heads), self.spec.dtype)
        return (KeysValues(zeros, zeros),) * self.depth

    def __call__(
        self,
        x: Hidden,
        positions: Int[Array, " t"],
        memory: Memory,
        cache: tuple[KeysValues, ...] | None = None,
        centres: Centres = None,
        segments: Segments | None = None,
        *,
        training: bool,
    ) -> tuple[Hidden, tuple[KeysValues, ...]]:
        """Decode consecutive `positions`, reading earlier ones from `cache`. Return the output and the updated cache.

        `x` may have several adjacent rows for each row of `memory`, as a beam search has.

        With `centres`, cross-attention favours the memory near each position's centre, and self-attention favours the
        most recent positions. With `segments`, a position attends only within its own sequence.
        """
        apply = remat_if(self.spec.remat and training, lambda layer, *inputs: layer(*inputs, training=training))
        new_cache = []
        for index, (layer, source) in enumerate(zip(self.layers, memory.layers, strict=True)):
            own_cache = cache[index] if cache else None
            x, keys_values = apply(layer, x, positions, source, memory.mask, own_cache, centres, segments)
            new_cache.append(keys_values)
        return self.norm(x) if self.final_norm else x, tuple(new_cache)
