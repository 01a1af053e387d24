"""The parts of the decoders."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from jtrain.nn.conv import convolve
from jtrain.recipes.layout.encoders import Text

_INITIALISE = nn.initializers.lecun_uniform()


class TiledConv(nn.Module):
    """A 3x3 convolution of a map joined with a vector that is the same in every cell.

    The vector meets each of the nine taps once, and each cell adds up the taps that fall inside the map.
    """

    features: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "n g g c"], vector: Float[Array, "n v"] | None = None
    ) -> Float[Array, "n g g features"]:
        _, side, _, channels = x.shape
        inputs = channels + (0 if vector is None else vector.shape[1])
        kernel = self.param("kernel", _INITIALISE, (3, 3, inputs, self.features)).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, (self.features,)).astype(self.dtype)
        y = convolve(x, kernel[:, :, :channels]) + bias
        if vector is None:
            return y
        reached = np.arange(side)[:, None] + np.arange(-1, 2)
        inside = (reached >= 0) & (reached < side)
        taps = jnp.einsum("nv,tvo->nto", vector, kernel.reshape(9, inputs, -1)[:, channels:])
        spread = jnp.einsum("ct,nto->nco", jnp.asarray(np.kron(inside, inside), self.dtype), taps)
        return y + spread.reshape(y.shape)


class ConvGru(nn.Module):
    """The gates are ordered update, reset, new. Only the new gate has a bias of its own on the state's side."""

    features: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: Float[Array, "b t g g c"], state: Float[Array, "b g g d"]) -> Float[Array, "b t g g d"]:
        width, gates = self.features, 2 * self.features
        kernel = self.param("state_kernel", _INITIALISE, (3, 3, width, 3 * width)).astype(self.dtype)
        bias = self.param("state_bias", nn.initializers.zeros, (width,)).astype(self.dtype)
        steps = x.swapaxes(0, 1)
        # The inputs' convolution is one large one, outside the scan.
        projected = TiledConv(3 * width, self.dtype, name="input")(steps.reshape(-1, *x.shape[2:]))

        def advance(state: Float[Array, "b g g d"], projected: Float[Array, "b g g 3*d"]) -> tuple[Array, Array]:
            recurrent = convolve(state, kernel)
            update, reset = jnp.split(jax.nn.sigmoid(projected[..., :gates] + recurrent[..., :gates]), 2, -1)
            new = jnp.tanh(projected[..., gates:] + reset * (recurrent[..., gates:] + bias))
            state = update * state + (1 - update) * new
            return state, state

        return lax.scan(advance, state, projected.reshape(*steps.shape[:-1], -1))[1].swapaxes(0, 1)


class WordAttention(nn.Module):
    """Scores each token by `query . (W key)`. W starts at 0, since unscaled scores would start saturated."""

    scaled: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, query: Float[Array, "b t q"], text: Text) -> tuple[Float[Array, "b t k"], Float[Array, "b t s"]]:
        """Return the weighted mean of the keys, and the weights' logarithms."""
        kernel = self.param("kernel", nn.initializers.zeros, (query.shape[-1], text.keys.shape[-1]))
        scores = jnp.einsum("btk,bsk->bts", query @ kernel.astype(self.dtype), text.keys).astype(jnp.float32)
        scores /= text.keys.shape[-1] ** 0.5 if self.scaled else 1
        log_weights = jax.nn.log_softmax(jnp.where(text.mask[:, None], scores, -1e30))
        return jnp.exp(log_weights).astype(self.dtype) @ text.keys, log_weights


class CellAttention(nn.Module):
    features: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Float[Array, "n g g c"], vector: Float[Array, "n v"] | None = None
    ) -> Float[Array, "n g g c"]:
        """Return the map, with each cell times its weight. The weights add up to 1."""
        hidden = nn.relu(TiledConv(self.features, self.dtype, name="hidden")(x, vector))
        scores = TiledConv(1, self.dtype, name="score")(hidden).astype(jnp.float32)
        return x * jax.nn.softmax(scores, (1, 2)).astype(self.dtype)
