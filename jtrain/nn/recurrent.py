"""Gated recurrent units as PyTorch defines them, and the additive attention that recurrent decoders use."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float


class Gru(nn.Module):
    """The gates are ordered reset, update, new. Both products have a bias, and the reset acts after the state's."""

    inputs: int
    features: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        def initialise(key: Array, shape: tuple[int, ...]) -> Float[Array, "..."]:
            return jax.random.uniform(key, shape, minval=-1) * self.features**-0.5

        self.input_kernel = self.param("input_kernel", initialise, (self.inputs, 3 * self.features))
        self.input_bias = self.param("input_bias", initialise, (3 * self.features,))
        self.state_kernel = self.param("state_kernel", initialise, (self.features, 3 * self.features))
        self.state_bias = self.param("state_bias", initialise, (3 * self.features,))

    def step(self, x: Float[Array, "b in"], state: Float[Array, "b d"]) -> Float[Array, "b d"]:
        return self._advance(self._project(x), state)

    def __call__(
        self, x: Float[Array, "b s in"], mask: Bool[Array, "b s"], reverse: bool = False
    ) -> tuple[Float[Array, "b s d"], Float[Array, "b d"]]:
        """Return the state at each position, and the last one. Padding leaves the state as it is."""

        def advance(state: Float[Array, "b d"], position: tuple[Array, Array]) -> tuple[Array, Array]:
            state = jnp.where(position[1][:, None], self._advance(position[0], state), state)
            return state, state

        # The inputs' product is one large one, outside the scan.
        positions = self._project(x).swapaxes(0, 1), mask.T
        last, states = lax.scan(advance, jnp.zeros((x.shape[0], self.features), self.dtype), positions, reverse=reverse)
        return states.swapaxes(0, 1), last

    @nn.nowrap
    def _project(self, x: Float[Array, "*b in"]) -> Float[Array, "*b 3*d"]:
        return x.astype(self.dtype) @ self.input_kernel.astype(self.dtype) + self.input_bias.astype(self.dtype)

    @nn.nowrap
    def _advance(self, projected: Float[Array, "b 3*d"], state: Float[Array, "b d"]) -> Float[Array, "b d"]:
        recurrent = state @ self.state_kernel.astype(self.dtype) + self.state_bias.astype(self.dtype)
        gates = 2 * self.features
        reset, update = jnp.split(jax.nn.sigmoid(projected[:, :gates] + recurrent[:, :gates]), 2, axis=1)
        new = jnp.tanh(projected[:, gates:] + reset * recurrent[:, gates:])
        return (1 - update) * new + update * state


class AdditiveAttention(nn.Module):
    """Scores each position by `v . tanh(W state + U memory + b)` (Bahdanau et al., 2015)."""

    features: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.query = nn.Dense(self.features, use_bias=False, dtype=self.dtype)
        self.key = nn.Dense(self.features, dtype=self.dtype)
        self.score = nn.Dense(1, use_bias=False, dtype=self.dtype)

    def keys(self, memory: Float[Array, "b s m"]) -> Float[Array, "b s d"]:
        """The part that is the same at every step."""
        return self.key(memory)

    def __call__(
        self,
        state: Float[Array, "b q"],
        keys: Float[Array, "b s d"],
        memory: Float[Array, "b s m"],
        mask: Bool[Array, "b s"],
    ) -> tuple[Float[Array, "b m"], Float[Array, "b s"]]:
        """Return the weighted mean of the memory, and the weights."""
        scores = self.score(jnp.tanh(self.query(state)[:, None] + keys))[..., 0].astype(jnp.float32)
        weights = jax.nn.softmax(jnp.where(mask, scores, -1e30)).astype(memory.dtype)
        return jnp.einsum("bs,bsm->bm", weights, memory), weights
