"""CSGNet (Sharma et al., 2018): a 3-D convolutional encoder, and a GRU that predicts one token at each step."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jtrain.nn.cpu_kernels.conv3d import SIZE, convolve
from jtrain.nn.decoding.autoregressive import shift_right
from jtrain.nn.layers.dropout import Dropout
from jtrain.nn.layers.norm import BatchNorm
from jtrain.nn.layers.recurrent import Gru
from jtrain.nn.layers.remat import remat_if
from jtrain.recipes.csg.language import START, TOKENS
from jtrain.recipes.csg.models import initializers
from jtrain.recipes.csg.renderer import Mask, Solids, Tokens, occupancy

Features = Float[Array, "*n features"]
State = Float[Array, "b d"]

_KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default.


class LabelScores(NamedTuple):
    """Each label's log-probability under teacher forcing, and whether it is the most likely token."""

    log_probabilities: Float[Array, "b t"]
    is_correct: Bool[Array, "b t"]


class _ConvBlock(nn.Module):
    """Convolution, ReLU, max pooling, dropout and batch norm. It halves each side of the grid."""

    features: int
    dropout: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b n n n in"], mask: Mask, training: bool) -> Float[Array, "..."]:
        kernel = self.param("kernel", _KERNEL_INIT, (SIZE, SIZE, SIZE, x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # The original computes one more plane along each axis, which its pooling drops. The bias and the ReLU
        # commute with max pooling, so they are applied after it, to an eighth as many values.
        x = nn.relu(max_pool(convolve(x.astype(self.dtype), kernel.astype(self.dtype))) + bias.astype(self.dtype))
        x = Dropout(self.dropout)(x, training=training)
        return BatchNorm(name="norm")(x, mask[:, None, None, None], training=training)


class CsgNet(nn.Module):
    """The network of 3DCSGNet. The encoder's features are an input to every step of the GRU."""

    grid: int
    channels: tuple[int, ...]
    embedding: int
    hidden: int
    dropout: float
    dtype: DTypeLike
    remat: bool
    geometric_init: bool

    def setup(self) -> None:
        self.blocks = [_ConvBlock(features, self.dropout, self.dtype) for features in self.channels]
        embed_init = initializers.embedding if self.geometric_init else nn.initializers.normal((3 * TOKENS) ** -0.5)
        output_init = initializers.output_kernel if self.geometric_init else _KERNEL_INIT
        self.embed = nn.Embed(TOKENS + 1, self.embedding, self.dtype, embedding_init=embed_init)
        self.embed_bias = self.param("embed_bias", nn.initializers.zeros, (self.embedding,))
        features = self.channels[-1] * (self.grid >> len(self.channels)) ** 3
        self.gru = Gru(features + self.embedding, self.hidden, self.dtype)
        self.expand = nn.Dense(self.hidden, dtype=self.dtype, kernel_init=_KERNEL_INIT)
        self.output = nn.Dense(TOKENS, dtype=self.dtype, kernel_init=output_init)
        self.drop = Dropout(self.dropout)

    def encode(self, solids: Solids, mask: Mask, training: bool = False) -> Features:
        x = occupancy(solids, self.grid)[..., None]
        for block in self.blocks:
            x = remat_if(self.remat and training, lambda block, x: block(x, mask, training))(block, x)
        return jnp.moveaxis(x, -1, 1).reshape(len(x), -1)

    def initial_state(self, features: Features) -> State:
        return jnp.zeros((len(features), self.hidden), self.dtype)

    def step(
        self, features: Features, previous: Int[Array, " b"], state: State
    ) -> tuple[Float[Array, "b tokens"], State]:
        """Return the next token's log-probabilities and the GRU's new state."""
        state = self.gru.step(self._gru_inputs(features, previous), state)
        return self._log_probabilities(state, False), state

    def teacher_force(self, features: Features, labels: Tokens, training: bool = False) -> Float[Array, "b t tokens"]:
        """Return every token's log-probability at each position, given the labels before it."""
        repeated = self.drop(jnp.repeat(features[:, None], labels.shape[1], 1), training=training)
        states, _ = self.gru(self._gru_inputs(repeated, shift_right(labels, START)), jnp.ones(labels.shape, bool))
        return self._log_probabilities(states, training)

    def __call__(self, solids: Solids, mask: Mask, labels: Tokens, training: bool) -> LabelScores:
        scores = self.teacher_force(self.encode(solids, mask, training), labels, training)
        return LabelScores(jnp.take_along_axis(scores, labels[..., None], -1)[..., 0], scores.argmax(-1) == labels)

    def _gru_inputs(self, features: Features, previous: Int[Array, "*n"]) -> Float[Array, "*n features+e"]:
        return jnp.concatenate([features, nn.relu(self.embed(previous) + self.embed_bias.astype(self.dtype))], -1)

    def _log_probabilities(self, states: Float[Array, "*shape d"], training: bool) -> Float[Array, "*shape tokens"]:
        hidden = nn.relu(self.expand(self.drop(states, training=training)))
        return jax.nn.log_softmax(self.output(self.drop(hidden, training=training)).astype(jnp.float32))


def max_pool(x: Float[Array, "b n n n c"]) -> Float[Array, "b n/2 n/2 n/2 c"]:
    """Pool 2 x 2 x 2 blocks. Ties are common inside a solid, and the first value gets the gradient, as in PyTorch."""
    for axis in (3, 2, 1):
        first, second = jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
        x = jnp.where(first >= second, first, second)
    return x
