"""The networks for an image's letters: one reads them onto the engine's map, and one writes them out again."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jtrain.nn.recurrent import Lstm
from jtrain.recipes.clevr.layers import Maps
from jtrain.recipes.clevr.letters import ALPHABET

_REACH = 1.5
"""How many cells from a letter it has faded to half."""


class LetterSpec(NamedTuple):
    hidden: int
    channels: int


class Reading(NamedTuple):
    vectors: Float[Array, "b n c"]
    ids: Int[Array, "b n"]
    places: Float[Array, "b n 2"]
    code: Float[Array, "b 2*d"]
    """The last state in each direction."""

    def laid_out(self, height: int, width: int) -> Maps:
        """Give each cell its nearest letter's vector, or nothing if none is near."""
        across, down = (self.places[:, None, None, :, axis] * size - 0.5 for axis, size in enumerate((width, height)))
        squares = (jnp.arange(width)[:, None] - across) ** 2 + (jnp.arange(height)[:, None, None] - down) ** 2
        scores = jnp.where(self.ids[:, None, None] > 0, 3 * (_REACH**2 - squares), -jnp.inf)
        shares = jax.nn.softmax(jnp.pad(scores, [(0, 0)] * 3 + [(0, 1)]))[..., :-1]
        return jnp.einsum("bhwn,bnc->bhwc", shares.astype(self.vectors.dtype), self.vectors)


class LetterReader(nn.Module):
    spec: LetterSpec
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        hidden = self.spec.hidden
        self.forward, self.backward = (Lstm(len(ALPHABET) + 2, hidden, self.dtype) for _ in range(2))
        self.projection = nn.Dense(self.spec.channels, dtype=self.dtype)
        self.norm = nn.LayerNorm(dtype=self.dtype)
        self.writer = Lstm(2 * hidden, 2 * hidden, self.dtype)
        self.written = nn.Dense(len(ALPHABET) + 2, dtype=self.dtype)

    def __call__(self, ids: Int[Array, "b n"], places: Float[Array, "b n 2"]) -> Reading:
        x = jnp.concatenate([jax.nn.one_hot(ids - 1, len(ALPHABET)), places], -1).swapaxes(0, 1)
        counts, rows = (ids > 0).sum(1), jnp.arange(len(ids))
        # Each row is reversed within its own length, so that the padding comes last in both directions.
        mirror = (counts - 1 - jnp.arange(len(x))[:, None]) % len(x)
        forward, backward = self.forward(x), self.backward(x[mirror, rows])
        code = jnp.concatenate([forward, backward], -1)[counts - 1, rows] * (counts[:, None] > 0)
        vectors = self.norm(self.projection(jnp.concatenate([forward, backward[mirror, rows]], -1)))
        return Reading(vectors.swapaxes(0, 1), ids, places, code)

    def write(self, reading: Reading) -> tuple[Float[Array, "b n letters"], Float[Array, "b n 2"]]:
        """Return each letter's logits and place, from the last states alone."""
        states = self.writer(jnp.broadcast_to(reading.code, (reading.ids.shape[1], *reading.code.shape)))
        written = self.written(states).astype(jnp.float32).swapaxes(0, 1)
        return written[..., :-2], written[..., -2:]
