"""The matcher: a small network that picks primitives by how well they fit the shape.

A GRU predicts what comes next: a primitive, an operator or STOP. To score the primitives, it predicts a weight for each
of the fixed `fit_features`, and a bias for each value of each attribute (kind, coordinates and sizes). So it does not
have to learn 6,631 separate classes, as CSGNet does.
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
from jaxtyping import Float, Int

from jtrain.nn.decoding.autoregressive import shift_right
from jtrain.nn.layers.recurrent import Gru
from jtrain.recipes.csg import language
from jtrain.recipes.csg.language import PRIMITIVES, START, STOP, TOKENS
from jtrain.recipes.csg.models.csgnet import LabelScores
from jtrain.recipes.csg.models.fit_features import CELLS, FEATURES, Cells, Coverage, FitFeatures, primitive_table
from jtrain.recipes.csg.renderer import Mask, Solids, Tokens, nth_true, occupancy

_LOGIT_SCALE = 8  # The features lie in [-1, 1], and the logits must reach tens.


class EncoderOutput(NamedTuple):
    """What is computed once for each shape: its cells, their sums over each primitive, and a learned embedding."""

    cells: Cells
    shape_sums: Float[Array, "b 2 primitives"]
    embedding: Float[Array, "b e"]


class DecoderState(NamedTuple):
    """The GRU's state, what the program covers so far, and the features from which the last token was chosen."""

    hidden: Float[Array, "b d"]
    coverage: Coverage
    features: FitFeatures


class Matcher(nn.Module):
    """The network. It has the same interface as `CsgNet`, and no dropout or batch norm."""

    grid: int
    embedding: int
    hidden: int
    dtype: DTypeLike

    def setup(self) -> None:
        # Each `name` is the layer's path in stored checkpoints.
        self.embed_shape = nn.Dense(self.embedding, dtype=self.dtype, name="summarise")
        self.embed_token = nn.Dense(self.embedding, dtype=self.dtype, name="embed")
        self.embed_fit = nn.Dense(self.embedding, dtype=self.dtype, name="notice")
        self.gru = Gru(3 * self.embedding, self.hidden, self.dtype)
        self.expand = nn.Dense(self.hidden, dtype=self.dtype)
        self.kinds = nn.Dense(TOKENS - PRIMITIVES + 1)
        self.feature_weights = nn.Dense(FEATURES, kernel_init=nn.initializers.zeros, name="weigh")
        self.attribute_bias = nn.Dense(_attributes().shape[1], kernel_init=nn.initializers.zeros, name="like")

    def encode(self, solids: Solids, mask: Mask) -> EncoderOutput:
        cells, coarse = occupancy(solids, CELLS), occupancy(solids, CELLS // 2)
        embedding = jnp.tanh(self.embed_shape(coarse.reshape(len(solids), -1)))
        return EncoderOutput(cells, primitive_table(self.grid).shape_sums(cells), embedding)

    def initial_state(self, encoded: EncoderOutput) -> DecoderState:
        rows = len(encoded.cells)
        hidden, features = jnp.zeros((rows, self.hidden), self.dtype), jnp.zeros((rows, FEATURES, PRIMITIVES))
        return DecoderState(hidden, Coverage.of(jnp.full(rows, STOP), self.grid), features)

    def step(
        self, encoded: EncoderOutput, previous: Int[Array, " b"], state: DecoderState
    ) -> tuple[Float[Array, "b tokens"], DecoderState]:
        """Return the next token's log-probabilities and the new state."""
        coverage = state.coverage.union(Coverage.of(previous, self.grid))
        features, residuals = primitive_table(self.grid).features(encoded.cells, encoded.shape_sums, coverage)
        inputs = self._gru_inputs(encoded.embedding, previous, [_features_of(state.features, previous), residuals])
        hidden = self.gru.step(inputs, state.hidden)
        x = nn.relu(self.expand(hidden))
        kinds = jax.nn.log_softmax(self.kinds(x))
        scores = jnp.concatenate([kinds[:, :1] + self._score_primitives(x, features), kinds[:, 1:]], 1)
        return scores, DecoderState(hidden, coverage, features)

    def __call__(self, solids: Solids, mask: Mask, labels: Tokens, training: bool) -> LabelScores:
        """Score the labels under teacher forcing.

        The result is that of calling `step` on each label. It is cheaper, because the primitives are scored only at the
        positions whose label is a primitive. Those are at most half, and are called slots here.
        """
        encoded = jax.tree.map(lambda x: x[:, None], self.encode(solids, mask))
        is_primitive, slots, rows = labels < PRIMITIVES, labels.shape[1] // 2, jnp.arange(len(labels))[:, None]
        steps, before = nth_true(is_primitive, slots), is_primitive.cumsum(1) - is_primitive
        primitives = labels[rows, steps]
        each = [Coverage.of(tokens, self.grid) for tokens in (jnp.full(len(labels), STOP), *primitives.T)]
        coverage = jax.tree.map(lambda *x: jnp.stack(x, 1), *itertools.accumulate(each, Coverage.union))
        measure = functools.partial(primitive_table(self.grid).features, encoded.cells, encoded.shape_sums)
        features, _ = measure(jax.tree.map(lambda x: x[:, :-1], coverage))
        _, residuals = measure(coverage)

        previous = shift_right(labels, START)
        fit = _features_of(features, primitives)[rows, before - 1] * (previous < PRIMITIVES)[..., None]
        embedding = encoded.embedding.repeat(labels.shape[1], 1)
        inputs = self._gru_inputs(embedding, previous, [fit, residuals[rows, before]])
        x = nn.relu(self.expand(self.gru(inputs, jnp.ones(labels.shape, bool))[0]))
        kinds, kind = jax.nn.log_softmax(self.kinds(x)), jnp.maximum(labels - PRIMITIVES + 1, 0)
        choices = self._score_primitives(x[rows, steps], features)
        chosen = jnp.take_along_axis(choices, jnp.minimum(primitives, PRIMITIVES - 1)[..., None], -1)[..., 0]
        slot = jnp.minimum(before, slots - 1)
        scores = jnp.take_along_axis(kinds, kind[..., None], -1)[..., 0] + is_primitive * chosen[rows, slot]
        is_correct = (kinds.argmax(-1) == kind) & (~is_primitive | (choices.argmax(-1) == primitives)[rows, slot])
        return LabelScores(scores, is_correct)

    def _gru_inputs(
        self, embedding: Float[Array, "*n e"], previous: Int[Array, "*n"], fit: list[Float[Array, "*n _"]]
    ) -> Float[Array, "*n 3*e"]:
        """`fit` holds the previous token's fit features, and the residuals after it."""
        x = nn.relu(self.embed_fit(4 * jnp.concatenate(fit, -1)))
        return jnp.concatenate([embedding, self.embed_token(jnp.asarray(_attributes())[previous]), x], -1)

    def _score_primitives(self, x: Float[Array, "*n d"], features: FitFeatures) -> Float[Array, "*n primitives"]:
        """Return each primitive's log-probability, given that the next token is a primitive."""
        weights, biases = _LOGIT_SCALE * self.feature_weights(x), self.attribute_bias(x)
        # The first product needs all the features' digits, and the second is a look-up.
        with jax.default_matmul_precision("highest"):
            logits = jnp.einsum("...m,...mp->...p", weights, features) + biases @ _attributes()[:PRIMITIVES].T
        return jax.nn.log_softmax(logits)


def _features_of(features: FitFeatures, tokens: Int[Array, "*n"]) -> Float[Array, "*n features"]:
    """Select each token's features. They are 0 for a token that is not a primitive."""
    return jnp.take_along_axis(features, tokens[..., None, None], -1, mode="fill", fill_value=0)[..., 0]


@functools.cache
def _attributes() -> Float[np.ndarray, "tokens+1 values"]:
    """Return each token's kind, coordinates and sizes as one-hot vectors, concatenated."""
    return np.hstack([column[:, None] == np.unique(column) for column in language.instructions().T]).astype(np.float32)
