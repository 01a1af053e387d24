"""CSGNet (Sharma et al., 2018): a 3-D convolutional encoder, and a GRU that writes a token at each step."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, UInt32

from jtrain.nn.conv3d import SIZE, convolve
from jtrain.nn.dropout import Dropout
from jtrain.nn.norm import BatchNorm
from jtrain.nn.recurrent import Gru
from jtrain.nn.remat import remat_if
from jtrain.recipes.csg import renderer
from jtrain.recipes.csg.language import START, TOKENS

_INITIALISE = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # PyTorch's default.


class Reading(NamedTuple):
    """Of each label, given those before it."""

    log_probabilities: Float[Array, "b t"]
    is_likeliest: Bool[Array, "b t"]


class _Block(nn.Module):
    features: int
    dropout: float
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b n n n in"], mask: Bool[Array, " b"], training: bool) -> Float[Array, "..."]:
        kernel = self.param("kernel", _INITIALISE, (SIZE, SIZE, SIZE, x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        # The original computes one more plane along each axis, which its pooling drops. The bias and the ReLU keep
        # the order of values, so they can wait until pooling has left an eighth of them.
        x = nn.relu(max_pool(convolve(x.astype(self.dtype), kernel.astype(self.dtype))) + bias.astype(self.dtype))
        x = Dropout(self.dropout)(x, training=training)
        return BatchNorm(name="norm")(x, mask[:, None, None, None], training=training)


class CsgNet(nn.Module):
    grid: int
    channels: tuple[int, ...]
    embedding: int
    hidden: int
    dropout: float
    dtype: DTypeLike
    remat: bool

    def setup(self) -> None:
        self.blocks = [_Block(features, self.dropout, self.dtype) for features in self.channels]
        initialise = nn.initializers.normal((3 * TOKENS) ** -0.5)
        self.embed = nn.Embed(TOKENS + 1, self.embedding, self.dtype, embedding_init=initialise)
        self.embed_bias = self.param("embed_bias", nn.initializers.zeros, (self.embedding,))
        features = self.channels[-1] * (self.grid >> len(self.channels)) ** 3
        self.gru = Gru(features + self.embedding, self.hidden, self.dtype)
        self.expand = nn.Dense(self.hidden, dtype=self.dtype, kernel_init=_INITIALISE)
        self.output = nn.Dense(TOKENS, dtype=self.dtype, kernel_init=_INITIALISE)
        self.drop = Dropout(self.dropout)

    def encode(
        self, solids: UInt32[Array, "b x y words"], mask: Bool[Array, " b"], training: bool = False
    ) -> Float[Array, "b features"]:
        x = renderer.occupancy(solids, self.grid)[..., None]
        for block in self.blocks:
            x = remat_if(self.remat and training, lambda block, x: block(x, mask, training))(block, x)
        return jnp.moveaxis(x, -1, 1).reshape(len(x), -1)

    def begin(self, features: Float[Array, "b features"]) -> Float[Array, "b d"]:
        return jnp.zeros((len(features), self.hidden), self.dtype)

    def step(
        self, features: Float[Array, "b features"], previous: Int[Array, " b"], state: Float[Array, "b d"]
    ) -> tuple[Float[Array, "b tokens"], Float[Array, "b d"]]:
        state = self.gru.step(jnp.concatenate([features, self._embed(previous)], -1), state)
        return self._log_probabilities(state, False), state

    def follow(
        self, features: Float[Array, "b features"], labels: Int[Array, "b t"], training: bool = False
    ) -> Float[Array, "b t tokens"]:
        previous = jnp.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=START)
        seen = self.drop(jnp.repeat(features[:, None], labels.shape[1], 1), training=training)
        states, _ = self.gru(jnp.concatenate([seen, self._embed(previous)], -1), jnp.ones(labels.shape, bool))
        return self._log_probabilities(states, training)

    def __call__(
        self, solids: UInt32[Array, "b x y words"], mask: Bool[Array, " b"], labels: Int[Array, "b t"], training: bool
    ) -> Reading:
        scores = self.follow(self.encode(solids, mask, training), labels, training)
        return Reading(jnp.take_along_axis(scores, labels[..., None], -1)[..., 0], scores.argmax(-1) == labels)

    def _embed(self, tokens: Int[Array, "*shape"]) -> Float[Array, "*shape e"]:
        return nn.relu(self.embed(tokens) + self.embed_bias.astype(self.dtype))

    def _log_probabilities(self, states: Float[Array, "*shape d"], training: bool) -> Float[Array, "*shape tokens"]:
        hidden = nn.relu(self.expand(self.drop(states, training=training)))
        return jax.nn.log_softmax(self.output(self.drop(hidden, training=training)).astype(jnp.float32))


def max_pool(x: Float[Array, "b n n n c"]) -> Float[Array, "b n/2 n/2 n/2 c"]:
    """Where values tie, as they do all over a solid's inside, the first takes the gradient, as in PyTorch."""
    for axis in (3, 2, 1):
        first, second = jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
        x = jnp.where(first >= second, first, second)
    return x
