"""GRUs and LSTMs as PyTorch defines them, and the additive attention that recurrent decoders use."""

import functools
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jtrain.nn.conv import mix_channels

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


def both_ways(
    forward: Gru, backward: Gru, x: Float[Array, "b s in"], mask: Bool[Array, "b s"]
) -> tuple[Float[Array, "b s 2*d"], Float[Array, "b 2*d"]]:
    """Return both directions' states side by side: at each position, and where each ends."""
    (ahead, last), (back, first) = forward(x, mask), backward(x, mask, reverse=True)
    return jnp.concatenate([ahead, back], -1), jnp.concatenate([last, first], -1)


class Lstm(_Gated):
    """The gates are ordered input, forget, cell, output. A state is the output and the cell."""

    gates = 4

    def blank(self, rows: int) -> LstmState:
        return (jnp.zeros((rows, self.features), self.dtype),) * 2

    def step(self, x: Float[Array, "b in"], state: LstmState) -> LstmState:
        return _lstm_cell(self._project(x) + self._recur(state[0]), state[1])

    def __call__(self, x: Float[Array, "s b in"]) -> Float[Array, "s b d"]:
        """Return the output at each position. Time comes first, which spares a stack of these its transposes."""
        return self._run(mix_channels(x.astype(self.dtype), self.input_kernel.astype(self.dtype)), None)

    def read_table(
        self, table: Float[Array, "words e"], ids: Int[Array, "s b"], code: Float[Array, "b in-e"] | None
    ) -> Float[Array, "s b d"]:
        """The same, where each input is `code` beside a row of `table`. Each is projected once, however often used."""
        kernel, split = self.input_kernel.astype(self.dtype), self.inputs - table.shape[1]
        words, words_kernel = table.astype(self.dtype), kernel[split:]
        projected = (words @ words_kernel)[ids] if len(table) < ids.size else words[ids] @ words_kernel
        return self._run(projected, None if code is None else code @ kernel[:split])

    @nn.nowrap
    def _run(self, projected: Float[Array, "s b 4*d"], shared: Float[Array, "b 4*d"] | None) -> Float[Array, "s b d"]:
        bias = jnp.broadcast_to((self.input_bias + self.state_bias).astype(self.dtype), projected.shape[1:])
        return _lstm_outputs(projected, bias if shared is None else bias + shared, self.state_kernel.astype(self.dtype))


def _lstm_cell(gates: Float[Array, "b 4*d"], cell: Float[Array, "b d"]) -> LstmState:
    admit, keep, new, show = jnp.split(gates, 4, axis=1)
    cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(new)
    return jax.nn.sigmoid(show) * jnp.tanh(cell), cell


@jax.custom_vjp
def _lstm_outputs(
    projected: Float[Array, "s b 4*d"], shared: Float[Array, "b 4*d"], kernel: Float[Array, "d 4*d"]
) -> Float[Array, "s b d"]:
    return _lstm_forward(projected, shared, kernel)[0]


def _lstm_forward(
    projected: Float[Array, "s b 4*d"], shared: Float[Array, "b 4*d"], kernel: Float[Array, "d 4*d"]
) -> tuple[Float[Array, "s b d"], tuple[Array, ...]]:
    """The gates overwrite `projected`, which saves clearing and filling another array of that size.

    Each step fetches the next one's input. Fused with the cell, the fetch would stop a CPU from vectorising it.
    """

    def advance(carried: tuple[Array, ...], step: Int[Array, ""]) -> tuple[tuple[Array, ...], LstmState]:
        every_gate, fetched, output, cell = carried
        gates = fetched + output @ kernel
        every_gate, (output, next_cell) = _put(every_gate, gates, step), _lstm_cell(gates, cell)
        return (every_gate, _get(every_gate, step + 1) + shared, output, next_cell), (output, cell)

    blank = jnp.zeros((len(shared), len(kernel)), projected.dtype)
    start: tuple[Array, ...] = projected, projected[0] + shared, blank, blank
    (gates, *_), (outputs, cells) = lax.scan(advance, start, jnp.arange(len(projected)))
    return outputs, (kernel, outputs, gates, cells)


def _lstm_backward(kept: tuple[Array, ...], cotangents: Float[Array, "s b d"]) -> tuple[Array, Array, Array]:
    """The kernel's gradient is one large product after the scan, instead of a sum of a small one for each step."""
    kernel, outputs, gates, cells = kept
    transposed = kernel.T

    def retreat(later: tuple[Array, ...], step: Int[Array, ""]) -> tuple[tuple[Array, ...], None]:
        every_gate, fetched, of_output, of_cell, of_shared = later
        pull_back = jax.vjp(_lstm_cell, fetched, _get(cells, step))[1]
        of_gates, of_cell = pull_back((of_output + _get(cotangents, step), of_cell))
        every_gate = _put(every_gate, of_gates, step)
        return (every_gate, _get(every_gate, step - 1), of_gates @ transposed, of_cell, of_shared + of_gates), None

    blank = jnp.zeros_like(outputs[0])
    start: tuple[Array, ...] = gates, gates[-1], blank, blank, jnp.zeros(gates.shape[1:], jnp.float32)
    (of_gates, *_, of_shared), _ = lax.scan(retreat, start, jnp.arange(len(gates)), reverse=True)
    previous = jnp.concatenate([blank[None], outputs[:-1]]).reshape(-1, len(kernel))
    return of_gates, of_shared.astype(gates.dtype), previous.T @ of_gates.reshape(len(previous), -1)


_lstm_outputs.defvjp(_lstm_forward, _lstm_backward)
_get = functools.partial(lax.dynamic_index_in_dim, axis=0, keepdims=False, allow_negative_indices=False)
_put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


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
