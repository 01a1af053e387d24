"""An autoencoder for an image's OCR letters, whose encoding the engine gets as extra channels."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jtrain.contract.recipe import Batch
from jtrain.nn.layers.recurrent import Lstm
from jtrain.recipes.clevr.config import TokensConfig
from jtrain.recipes.clevr.data.letters import ALPHABET
from jtrain.recipes.clevr.models.layers import FeatureMap

_RADIUS = 1.5
"""The distance from a letter, in cells, at which its vector has faded to half."""


class EncodedLetters(NamedTuple):
    """A vector for each letter, with the letter's id and position."""

    vectors: Float[Array, "b n c"]
    ids: Int[Array, "b n"]
    places: Float[Array, "b n 2"]
    final_state: Float[Array, "b 2*d"]
    """The last state in each direction."""

    def to_feature_map(self, height: int, width: int) -> FeatureMap:
        """Give each cell its nearest letter's vector, or nothing if none is near."""
        across, down = (self.places[:, None, None, :, axis] * size - 0.5 for axis, size in enumerate((width, height)))
        squared_distances = (jnp.arange(width)[:, None] - across) ** 2 + (jnp.arange(height)[:, None, None] - down) ** 2
        scores = jnp.where(self.ids[:, None, None] > 0, 3 * (_RADIUS**2 - squared_distances), -jnp.inf)
        weights = jax.nn.softmax(jnp.pad(scores, [(0, 0)] * 3 + [(0, 1)]))[..., :-1]
        return jnp.einsum("bhwn,bnc->bhwc", weights.astype(self.vectors.dtype), self.vectors)


class LetterEncoder(nn.Module):
    """A bidirectional LSTM over the letters, and a decoder for the reconstruction loss."""

    settings: TokensConfig
    dtype: DTypeLike

    def setup(self) -> None:
        hidden = self.settings.hidden
        self.forward, self.backward = (Lstm(len(ALPHABET) + 2, hidden, self.dtype) for _ in range(2))
        self.projection = nn.Dense(self.settings.channels, dtype=self.dtype)
        self.norm = nn.LayerNorm(dtype=self.dtype)
        # The decoder and its output layer. Stored parameter paths have these names.
        self.writer = Lstm(2 * hidden, 2 * hidden, self.dtype)
        self.written = nn.Dense(len(ALPHABET) + 2, dtype=self.dtype)

    def __call__(self, batch: Batch) -> EncodedLetters:
        ids, places = batch["letters"], batch["places"]
        x = jnp.concatenate([jax.nn.one_hot(ids - 1, len(ALPHABET)), places], -1).swapaxes(0, 1)
        counts, rows = (ids > 0).sum(1), jnp.arange(len(ids))
        # Each row is reversed within its own length, so that the padding comes last in both directions.
        reverse = (counts - 1 - jnp.arange(len(x))[:, None]) % len(x)
        forward, backward = self.forward(x), self.backward(x[reverse, rows])
        final_state = jnp.concatenate([forward, backward], -1)[counts - 1, rows] * (counts[:, None] > 0)
        vectors = self.norm(self.projection(jnp.concatenate([forward, backward[reverse, rows]], -1)))
        return EncodedLetters(vectors.swapaxes(0, 1), ids, places, final_state)

    def reconstruct(self, batch: Batch) -> tuple[Float[Array, "b n letters"], Float[Array, "b n 2"]]:
        """Return each letter's logits and position, from the final state alone."""
        state = self(batch).final_state
        states = self.writer(jnp.broadcast_to(state, (batch["letters"].shape[1], *state.shape)))
        outputs = self.written(states).astype(jnp.float32).swapaxes(0, 1)
        return outputs[..., :-2], outputs[..., -2:]
