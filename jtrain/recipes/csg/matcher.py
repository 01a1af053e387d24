"""A small network that picks primitives by how they fit the shape, instead of learning 6,631 classes of voxels.

A GRU says what comes next: a primitive, an operator or the end. For a primitive, it weighs the measures of
`evidence`, and adds a liking for each value of each parameter.
"""

import functools
import itertools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, UInt32

from jtrain.nn.recurrent import Gru
from jtrain.recipes.csg import language, renderer
from jtrain.recipes.csg.csgnet import Reading
from jtrain.recipes.csg.evidence import CELLS, MEASURES, Cells, Placed, catalogue
from jtrain.recipes.csg.language import PRIMITIVES, START, STOP, TOKENS

_SHARPNESS = 8  # The measures lie in [-1, 1], and the logits must reach tens.

Measures = Float[Array, "*n measures primitives"]


class Seen(NamedTuple):
    cells: Cells
    whole_sums: Float[Array, "b 2 primitives"]
    summary: Float[Array, "b d"]


class Progress(NamedTuple):
    state: Float[Array, "b d"]
    placed: Placed
    measures: Float[Array, "b measures primitives"]


class Matcher(nn.Module):
    grid: int
    embedding: int
    hidden: int
    dtype: DTypeLike

    def setup(self) -> None:
        self.summarise = nn.Dense(self.embedding, dtype=self.dtype)
        self.embed = nn.Dense(self.embedding, dtype=self.dtype)
        self.notice = nn.Dense(self.embedding, dtype=self.dtype)
        self.gru = Gru(3 * self.embedding, self.hidden, self.dtype)
        self.expand = nn.Dense(self.hidden, dtype=self.dtype)
        self.kinds = nn.Dense(TOKENS - PRIMITIVES + 1)
        self.weigh = nn.Dense(MEASURES, kernel_init=nn.initializers.zeros)
        self.like = nn.Dense(_parameter_values().shape[1], kernel_init=nn.initializers.zeros)

    def encode(self, solids: UInt32[Array, "b x y words"], mask: Bool[Array, " b"]) -> Seen:
        cells, coarse = renderer.occupancy(solids, CELLS), renderer.occupancy(solids, CELLS // 2)
        summary = jnp.tanh(self.summarise(coarse.reshape(len(solids), -1)))
        return Seen(cells, catalogue(self.grid).whole_sums(cells), summary)

    def begin(self, seen: Seen) -> Progress:
        rows = len(seen.cells)
        state, measures = jnp.zeros((rows, self.hidden), self.dtype), jnp.zeros((rows, MEASURES, PRIMITIVES))
        return Progress(state, Placed.of(jnp.full(rows, STOP), self.grid), measures)

    def step(
        self, seen: Seen, previous: Int[Array, " b"], progress: Progress
    ) -> tuple[Float[Array, "b tokens"], Progress]:
        placed = progress.placed.join(Placed.of(previous, self.grid))
        measures, totals = self._measure(seen, placed)
        inputs = self._inputs(seen.summary, previous, _measures_of(progress.measures, previous), totals)
        state = self.gru.step(inputs, progress.state)
        hidden = nn.relu(self.expand(state))
        kinds = jax.nn.log_softmax(self.kinds(hidden))
        scores = jnp.concatenate([kinds[:, :1] + self._choose(hidden, measures), kinds[:, 1:]], 1)
        return scores, Progress(state, placed, measures)

    def __call__(
        self, solids: UInt32[Array, "b x y words"], mask: Bool[Array, " b"], labels: Int[Array, "b t"], training: bool
    ) -> Reading:
        """As `step` would, but the primitives are measured and scored only where the label is one."""
        seen, is_primitive = self.encode(solids, mask), labels < PRIMITIVES
        slots, rows = labels.shape[1] // 2, jnp.arange(len(labels))[:, None]
        steps, before = renderer.nth_true(is_primitive, slots), is_primitive.cumsum(1) - is_primitive
        primitives = labels[rows, steps]
        each = [Placed.of(tokens, self.grid) for tokens in (jnp.full(len(labels), STOP), *primitives.T)]
        placed = jax.tree.map(lambda *x: jnp.stack(x, 1), *itertools.accumulate(each, Placed.join))
        shared = jax.tree.map(lambda x: x[:, None], seen)
        measures, _ = self._measure(shared, jax.tree.map(lambda x: x[:, :-1], placed))
        _, totals = self._measure(shared, placed)

        previous = jnp.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=START)
        fits = _measures_of(measures, primitives)[rows, before - 1] * (previous < PRIMITIVES)[..., None]
        summary = jnp.repeat(shared.summary, labels.shape[1], 1)
        states, _ = self.gru(self._inputs(summary, previous, fits, totals[rows, before]), jnp.ones(labels.shape, bool))
        hidden = nn.relu(self.expand(states))
        kinds, kind = jax.nn.log_softmax(self.kinds(hidden)), jnp.maximum(labels - PRIMITIVES + 1, 0)
        choices = self._choose(hidden[rows, steps], measures)
        chosen = jnp.take_along_axis(choices, jnp.minimum(primitives, PRIMITIVES - 1)[..., None], -1)[..., 0]
        slot = jnp.minimum(before, slots - 1)
        scores = jnp.take_along_axis(kinds, kind[..., None], -1)[..., 0] + is_primitive * chosen[rows, slot]
        is_right = (kinds.argmax(-1) == kind) & (~is_primitive | (choices.argmax(-1) == primitives)[rows, slot])
        return Reading(scores, is_right)

    def _measure(self, seen: Seen, placed: Placed) -> tuple[Measures, Float[Array, "*n totals"]]:
        measures, totals = catalogue(self.grid).measure(seen.cells, seen.whole_sums, placed)
        return jnp.stack(jnp.broadcast_arrays(*measures), -2), totals

    def _inputs(
        self,
        summary: Float[Array, "*n e"],
        previous: Int[Array, "*n"],
        fits: Float[Array, "*n measures"],
        totals: Float[Array, "*n totals"],
    ) -> Float[Array, "*n 3*e"]:
        noticed = nn.relu(self.notice(4 * jnp.concatenate([fits, totals], -1)))
        return jnp.concatenate([summary, self.embed(jnp.asarray(_parameter_values())[previous]), noticed], -1)

    def _choose(self, hidden: Float[Array, "*n d"], measures: Measures) -> Float[Array, "*n primitives"]:
        logits = jnp.einsum("...m,...mp->...p", _SHARPNESS * self.weigh(hidden), measures)
        return jax.nn.log_softmax(logits + self.like(hidden) @ _parameter_values()[:PRIMITIVES].T)


def _measures_of(measures: Measures, tokens: Int[Array, "*n"]) -> Float[Array, "*n measures"]:
    """Those of a token that is no primitive are 0."""
    return jnp.take_along_axis(measures, tokens[..., None, None], -1, mode="fill", fill_value=0)[..., 0]


@functools.cache
def _parameter_values() -> Float[np.ndarray, "tokens+1 values"]:
    """Each token's kind, coordinates and sizes, one-hot and side by side."""
    return np.hstack([column[:, None] == np.unique(column) for column in language.instructions().T]).astype(np.float32)
