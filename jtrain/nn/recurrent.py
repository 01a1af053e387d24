"""GRUs and LSTMs as PyTorch defines them, and the additive attention that recurrent decoders use."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

LstmState = tuple[Float[Array, "b d"], Float[Array, "b d"]]


class _Gated(nn.Module):
    gates: ClassVar[int]
    inputs: int
    features: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        def initialise(key: Array, shape: tuple[int, ...]) -> Float[Array, "..."]:
            return jax.random.uniform(key, shape, minval=-1) * self.features**-0.5

        width = self.gates * self.features
        self.input_kernel = self.param("input_kernel", initialise, (self.inputs, width))
        self.input_bias = self.param("input_bias", initialise, (width,))
        self.state_kernel = self.param("state_kernel", initialise, (self.features, width))
        self.state_bias = self.param("state_bias", initialise, (width,))

    @nn.nowrap
    def _project(self, x: Float[Array, "*b in"]) -> Float[Array, "*b gates*d"]:
        return x.astype(self.dtype) @ self.input_kernel.astype(self.dtype) + self.input_bias.astype(self.dtype)

    @nn.nowrap
    def _recur(self, state: Float[Array, "b d"]) -> Float[Array, "b gates*d"]:
        return state @ self.state_kernel.astype(self.dtype) + self.state_bias.astype(self.dtype)


class Gru(_Gated):
    """The gates are ordered reset, update, new. Both products have a bias, and the reset acts after the state's."""

    gates = 3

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
    def _advance(self, projected: Float[Array, "b 3*d"], state: Float[Array, "b d"]) -> Float[Array, "b d"]:
        recurrent = self._recur(state)
        gates = 2 * self.features
        reset, update = jnp.split(jax.nn.sigmoid(projected[:, :gates] + recurrent[:, :gates]), 2, axis=1)
        new = jnp.tanh(projected[:, gates:] + reset * recurrent[:, gates:])
        return (1 - update) * new + update * state


class Lstm(_Gated):
    """The gates are ordered input, forget, cell, output. A state is the output and the cell."""

    gates = 4

    def blank(self, rows: int) -> LstmState:
        return (jnp.zeros((rows, self.features), self.dtype),) * 2

    def step(self, x: Float[Array, "b in"], state: LstmState) -> LstmState:
        return self._advance(self._project(x), state)

    def __call__(self, x: Float[Array, "s b in"]) -> Float[Array, "s b d"]:
        """Return the output at each position. Time comes first, which spares a stack of these its transposes."""

        def advance(state: LstmState, projected: Float[Array, "b 4*d"]) -> tuple[LstmState, Float[Array, "b d"]]:
            state = self._advance(projected, state)
            return state, state[0]

        return lax.scan(advance, self.blank(x.shape[1]), self._project(x))[1]

    @nn.nowrap
    def _advance(self, projected: Float[Array, "b 4*d"], state: LstmState) -> LstmState:
        admit, keep, new, show = jnp.split(projected + self._recur(state[0]), 4, axis=1)
        cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(new)
        return jax.nn.sigmoid(show) * jnp.tanh(cell), cell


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
