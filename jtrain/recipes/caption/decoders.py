"""The three word decoders. Each can read a whole caption at once, or go one word at a time."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jtrain.nn import transformer
from jtrain.nn.decoding import Cache
from jtrain.nn.dropout import Dropout
from jtrain.nn.recurrent import AdditiveAttention, Gru
from jtrain.recipes.caption.encoders import Heard

Context = Any
"""What a decoder computes from the audio once: a pytree with a row for each clip."""

Words = Float[Array, "b t e"]
Followed = tuple[Float[Array, "b t d"], Float[Array, "b t s"] | None]
"""Each position's state and, where the decoder has any, its attention."""


class GruDecoder(nn.Module):
    """Hears only the pooled audio, beside every word."""

    inputs: int
    hidden: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.gru = Gru(self.inputs, self.hidden, self.dtype)

    def begin(self, heard: Heard, length: int) -> tuple[Context, Cache]:
        return heard.pooled, jnp.zeros((len(heard.mask), self.hidden), self.dtype)

    def step(
        self, pooled: Context, state: Cache, word: Float[Array, "b e"], position: Int[Array, ""], training: bool
    ) -> tuple[Float[Array, "b d"], Cache]:
        state = self.gru.step(jnp.concatenate([word, pooled], axis=-1), state)
        return state, state

    def follow(self, heard: Heard, words: Words, training: bool) -> Followed:
        inputs = jnp.concatenate([words, jnp.repeat(heard.pooled[:, None], words.shape[1], axis=1)], axis=-1)
        return self.gru(inputs, jnp.ones(words.shape[:2], bool))[0], None


class AttentionDecoder(nn.Module):
    """A GRU that, before each word, attends to the encoder's steps from its previous state."""

    inputs: int
    hidden: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.gru = Gru(self.inputs, self.hidden, self.dtype)
        self.attention = AdditiveAttention(self.hidden, self.dtype)

    def begin(self, heard: Heard, length: int) -> tuple[Context, Cache]:
        context = self.attention.keys(heard.steps), heard.steps, heard.mask
        return context, jnp.zeros((len(heard.mask), self.hidden), self.dtype)

    def step(
        self, context: Context, state: Cache, word: Float[Array, "b e"], position: Int[Array, ""], training: bool
    ) -> tuple[Float[Array, "b d"], Cache]:
        state, _ = self._advance(state, word, context)
        return state, state

    def follow(self, heard: Heard, words: Words, training: bool) -> Followed:
        over_words = nn.scan(
            AttentionDecoder._advance,
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=(1, nn.broadcast),
            out_axes=1,
        )
        context, state = self.begin(heard, words.shape[1])
        return over_words(self, state, words, context)[1]

    def _advance(
        self, state: Float[Array, "b d"], word: Float[Array, "b e"], context: Context
    ) -> tuple[Float[Array, "b d"], tuple[Float[Array, "b d"], Float[Array, "b s"]]]:
        attended, weights = self.attention(state, *context)
        state = self.gru.step(jnp.concatenate([word, attended], axis=-1), state)
        return state, (state, weights)


class TransformerDecoder(nn.Module):
    spec: transformer.TransformerSpec
    depth: int

    def setup(self) -> None:
        self.stack = transformer.Decoder(self.spec, self.depth, final_norm=False)
        self.dropout = Dropout(self.spec.dropout)

    def begin(self, heard: Heard, length: int) -> tuple[Context, Cache]:
        return self.stack.remember(heard.steps, heard.mask), self.stack.empty_cache(len(heard.mask), length)

    def step(
        self, memory: Context, cache: Cache, word: Float[Array, "b e"], position: Int[Array, ""], training: bool
    ) -> tuple[Float[Array, "b d"], Cache]:
        states, cache = self._decode(word[:, None], position[None], memory, cache, training)
        return states[:, 0], cache

    def follow(self, heard: Heard, words: Words, training: bool) -> Followed:
        """The attention is the mean of the last layer's heads, if the collection `intermediates` is mutable."""
        memory = self.stack.remember(heard.steps, heard.mask)
        states, _ = self._decode(words, jnp.arange(words.shape[1]), memory, None, training)
        sown: Any = self.stack.layers[-1].cross_attention.get_variable("intermediates", "weights")
        return states, sown[-1].mean(1) if sown else None

    def _decode(
        self, words: Words, positions: Int[Array, " t"], memory: Context, cache: Cache, training: bool
    ) -> tuple[Float[Array, "b t d"], Cache]:
        x = self.dropout(transformer.scale_and_place(words, positions), training=training)
        return self.stack(x, positions, memory, cache, training=training)
