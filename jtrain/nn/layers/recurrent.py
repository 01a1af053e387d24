"""GRUs and LSTMs as PyTorch defines them, and the additive attention that recurrent decoders use."""

import functools
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jtrain.nn.cpu_kernels.linear import project
from jtrain.nn.cpu_kernels.lstm import Gates, GateSequence, LstmState, lstm_cell
from jtrain.nn.layers.lstm_stack import UpperLayer, run_lstm_stack
from jtrain.nn.lean_scan import Keep, deferred_scan, keep_nothing

State = Float[Array, "b d"]
Mask = Bool[Array, "b s"]


class _GatedRnn(nn.Module):
    """The parameters that a GRU and an LSTM both have, with PyTorch's initialisation."""

    gates: ClassVar[int]
    inputs: int
    features: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        def uniform(key: Array, shape: tuple[int, ...]) -> Float[Array, "..."]:
            return jax.random.uniform(key, shape, minval=-1) * self.features**-0.5

        width = self.gates * self.features
        self.input_kernel = self.param("input_kernel", uniform, (self.inputs, width))
        self.input_bias = self.param("input_bias", uniform, (width,))
        self.state_kernel = self.param("state_kernel", uniform, (self.features, width))
        self.state_bias = self.param("state_bias", uniform, (width,))

    @nn.nowrap
    def _project_input(self, x: Float[Array, "*b in"]) -> Float[Array, "*b gates*d"]:
        return x.astype(self.dtype) @ self.input_kernel.astype(self.dtype) + self.input_bias.astype(self.dtype)

    @nn.nowrap
    def _project_state(self, state: State) -> Float[Array, "b gates*d"]:
        return state @ self.state_kernel.astype(self.dtype) + self.state_bias.astype(self.dtype)


class Gru(_GatedRnn):
    """A gated recurrent unit (Cho et al., 2014) from `inputs` to `features` channels.

    As in PyTorch, the gates are ordered reset, update, new. The input and the state each have a bias, and the reset
    gate is applied after the state's projection.

    >>> gru, x, mask = jtrain.nn.Gru(inputs=3, features=8), np.ones((2, 5, 3)), np.ones((2, 5), bool)
    >>> (states, final), variables = jax.eval_shape(gru.init_with_output, jax.random.key(0), x, mask)
    >>> states.shape, final.shape
    ((2, 5, 8), (2, 8))
    """

    gates = 3

    def step(self, x: Float[Array, "b in"], state: State, keep: Keep = keep_nothing) -> State:
        """Return the state after one input. `keep` is for jtrain's own loops."""
        return _gru_cell(keep(self._project_input(x)), keep(self._project_state(state)), state)

    def __call__(
        self, x: Float[Array, "b s in"], mask: Mask, reverse: bool = False
    ) -> tuple[Float[Array, "b s d"], State]:
        """Return the state at each position, and the final state. A padded position leaves the state unchanged."""
        return _run_grus([self._pass_over(x, mask)], [reverse])[0]

    def _pass_over(self, x: Float[Array, "b s in"], mask: Mask) -> "_GruPass":
        kernel, bias = self.state_kernel.astype(self.dtype), self.state_bias.astype(self.dtype)
        # Projecting all inputs before the scan makes one large matrix product out of many small ones.
        return _GruPass(kernel, bias, self._project_input(x).swapaxes(0, 1), mask.T)


class _GruPass(NamedTuple):
    """What a GRU's loop over a sequence reads."""

    kernel: Float[Array, "d 3*d"]
    bias: Float[Array, " 3*d"]
    projected: Float[Array, "s b 3*d"]
    mask: Bool[Array, "s b"]


def _run_grus(passes: Sequence[_GruPass], reverse: Sequence[bool]) -> list[tuple[Float[Array, "b s d"], State]]:
    """Return the states and the final state of each of several passes of one size."""
    cpu, accelerator = (functools.partial(run, reverse=reverse) for run in (_one_by_one, _in_one_loop))
    sequences = zip(lax.platform_dependent(passes, cpu=cpu, default=accelerator), reverse, strict=True)
    return [(states.swapaxes(0, 1), states[0 if is_reversed else -1]) for states, is_reversed in sequences]


def _one_by_one(passes: Sequence[_GruPass], reverse: Sequence[bool]) -> list[Float[Array, "s b d"]]:
    def run(gru: _GruPass, is_reversed: bool) -> Float[Array, "s b d"]:
        zeros = jnp.zeros((gru.mask.shape[1], len(gru.kernel)), gru.kernel.dtype)
        step = functools.partial(_masked_gru_step, gru.kernel, gru.bias)
        return lax.scan(step, zeros, (gru.projected, gru.mask), reverse=is_reversed)[1]

    return list(map(run, passes, reverse))


def _in_one_loop(passes: Sequence[_GruPass], reverse: Sequence[bool]) -> list[Float[Array, "s b d"]]:
    """Stack the passes, so that every kernel serves them all. On a CPU, that is slower."""

    def in_order(sequences: Sequence[Array]) -> list[Array]:
        return [x[::-1] if is_reversed else x for x, is_reversed in zip(sequences, reverse, strict=True)]

    kernels, biases, projected, masks = zip(*passes, strict=True)
    inputs = jnp.stack(in_order(projected), 1), jnp.stack(in_order(masks), 1)
    zeros = jnp.zeros((len(passes), masks[0].shape[1], len(kernels[0])), kernels[0].dtype)
    step = functools.partial(_masked_gru_step, jnp.stack(kernels), jnp.stack(biases)[:, None])
    return in_order(jnp.unstack(deferred_scan(step, zeros, inputs), axis=1))


def _masked_gru_step(
    kernel: Array, bias: Array, state: Float[Array, "*b d"], inputs: tuple[Array, Array], keep: Keep = keep_nothing
) -> tuple[Float[Array, "*b d"], Float[Array, "*b d"]]:
    projected, is_real = inputs
    state = jnp.where(is_real[..., None], _gru_cell(projected, keep(state @ kernel + bias), state), state)
    return state, state


def _gru_cell(
    projected: Float[Array, "*b 3*d"], recurrent: Float[Array, "*b 3*d"], state: Float[Array, "*b d"]
) -> Float[Array, "*b d"]:
    split = 2 * state.shape[-1]
    reset, update = jnp.split(jax.nn.sigmoid(projected[..., :split] + recurrent[..., :split]), 2, axis=-1)
    new = jnp.tanh(projected[..., split:] + reset * recurrent[..., split:])
    return (1 - update) * new + update * state


def bidirectional(
    forward: Gru, backward: Gru, x: Float[Array, "b s in"], mask: Mask
) -> tuple[Float[Array, "b s 2*d"], Float[Array, "b 2*d"]]:
    """Run a bidirectional GRU. Return the states at each position and the final ones, with the directions joined.

    >>> import flax.linen as nn
    >>> class Reader(nn.Module):
    ...     @nn.compact
    ...     def __call__(self, x, mask):
    ...         return jtrain.nn.bidirectional(jtrain.nn.Gru(3, 8), jtrain.nn.Gru(3, 8), x, mask)
    >>> x, mask = np.ones((2, 5, 3)), np.ones((2, 5), bool)
    >>> (states, final), variables = jax.eval_shape(Reader().init_with_output, jax.random.key(0), x, mask)
    >>> states.shape, final.shape
    ((2, 5, 16), (2, 16))
    """
    if (forward.features, forward.dtype) == (backward.features, backward.dtype):
        results = _run_grus([forward._pass_over(x, mask), backward._pass_over(x, mask)], [False, True])
    else:
        results = [forward(x, mask), backward(x, mask, reverse=True)]
    (forward_states, forward_final), (backward_states, backward_final) = results
    return jnp.concatenate([forward_states, backward_states], -1), jnp.concatenate([forward_final, backward_final], -1)


class Lstm(_GatedRnn):
    """A long short-term memory layer from `inputs` to `features` channels.

    As in PyTorch, the gates are ordered input, forget, cell, output. The state is the pair (hidden, cell).

    Time is the first axis of its input and output. It takes no mask, so pad each sequence at its end.

    >>> lstm, x = jtrain.nn.Lstm(inputs=3, features=8), np.ones((5, 2, 3))
    >>> outputs, variables = jax.eval_shape(lstm.init_with_output, jax.random.key(0), x)
    >>> outputs.shape
    (5, 2, 8)
    """

    gates = 4

    def initial_state(self, rows: int) -> LstmState:
        """Return the zero state, for the first `step`."""
        return (jnp.zeros((rows, self.features), self.dtype),) * 2

    def step(self, x: Float[Array, "b in"], state: LstmState, keep: Keep = keep_nothing) -> LstmState:
        """Return the state after one input. `keep` is for jtrain's own loops."""
        return self.step_on_gates(self._project_input(x), state, keep)

    def step_on_gates(self, projected: Gates, state: LstmState, keep: Keep = keep_nothing) -> LstmState:
        """Like `step`, for an input that is already projected."""
        hidden, cell = state
        return lstm_cell(keep(projected + self._project_state(hidden)), cell)

    def project_embeddings(
        self, table: Float[Array, "words e"], context: Float[Array, "b in-e"]
    ) -> tuple[Float[Array, "words 4*d"], Gates]:
        """Return each word's share of the projected input, and the context's. `step_on_gates` takes their sum."""
        context_kernel, table_kernel = self._split_input_kernel(table.shape[1])
        return table.astype(self.dtype) @ table_kernel, context @ context_kernel + self.input_bias.astype(self.dtype)

    def __call__(self, x: Float[Array, "s b in"]) -> Float[Array, "s b d"]:
        """Return the output at each position. Time is the first axis, so stacked layers need no transposes."""
        return self._scan(project(x.astype(self.dtype), self.input_kernel.astype(self.dtype)), None, ())

    def run_on_embeddings(
        self,
        table: Float[Array, "words e"],
        ids: Int[Array, "s b"],
        context: Float[Array, "b in-e"] | None,
        above: Sequence[UpperLayer] = (),
    ) -> Float[Array, "s b d"]:
        """Like calling the layer on `table[ids]`, with `context` concatenated in front of every input, but faster.

        The context is projected once for the whole sequence. The table is projected before the lookup when that is less
        work. With layers `above` this one, the output is that of the last.
        """
        context_kernel, table_kernel = self._split_input_kernel(table.shape[1])
        table = table.astype(self.dtype)
        projected = (table @ table_kernel)[ids] if len(table) < ids.size else table[ids] @ table_kernel
        return self._scan(projected, None if context is None else context @ context_kernel, above)

    def as_upper_layer(self, dropout: Float[Array, "s b d"] | None) -> UpperLayer:
        """Return this layer's weights, to stack on a layer of its size. `dropout` multiplies its input."""
        weights = self.input_kernel, self.state_kernel, self.input_bias + self.state_bias
        input_kernel, state_kernel, bias = (x.astype(self.dtype) for x in weights)
        return UpperLayer(input_kernel, state_kernel, bias, dropout)

    @nn.nowrap
    def _split_input_kernel(self, embedding: int) -> tuple[Float[Array, "in-e 4*d"], Float[Array, "e 4*d"]]:
        kernel, split = self.input_kernel.astype(self.dtype), self.inputs - embedding
        return kernel[:split], kernel[split:]

    @nn.nowrap
    def _scan(
        self, projected: GateSequence, context_gates: Gates | None, above: Sequence[UpperLayer]
    ) -> Float[Array, "s b d"]:
        bias = jnp.broadcast_to((self.input_bias + self.state_bias).astype(self.dtype), projected.shape[1:])
        bias = bias if context_gates is None else bias + context_gates
        return run_lstm_stack(projected, bias, self.state_kernel.astype(self.dtype), above)


class AdditiveAttention(nn.Module):
    """Attention that scores each position by `v . tanh(W state + U memory + b)` (Bahdanau et al., 2015).

    >>> state, memory, mask = jnp.ones((2, 4)), jnp.ones((2, 5, 6)), np.ones((2, 5), bool)
    >>> def attend(attention):
    ...     return attention(state, attention.keys(memory), memory, mask)
    >>> run = lambda key: jtrain.nn.AdditiveAttention(8).init_with_output(key, method=attend)
    >>> (context, weights), variables = jax.eval_shape(run, jax.random.key(0))
    >>> context.shape, weights.shape
    ((2, 6), (2, 5))
    """

    features: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.query = nn.Dense(self.features, use_bias=False, dtype=self.dtype)
        self.key = nn.Dense(self.features, dtype=self.dtype)
        self.score = nn.Dense(1, use_bias=False, dtype=self.dtype)

    def keys(self, memory: Float[Array, "b s m"]) -> Float[Array, "b s k"]:
        """Project the memory. The result is the same at every decoding step, so compute it once."""
        return self.key(memory)

    def __call__(
        self,
        state: State,
        keys: Float[Array, "b s k"],
        memory: Float[Array, "b s m"],
        mask: Mask,
        keep: Keep = keep_nothing,
    ) -> tuple[Float[Array, "b m"], Float[Array, "b s"]]:
        """Return the context vector (the weighted mean of the memory) and the attention weights."""
        scores = keep(self.score(jnp.tanh(keep(self.query(state))[:, None] + keys))[..., 0])
        weights = jax.nn.softmax(jnp.where(mask, scores.astype(jnp.float32), -1e30)).astype(memory.dtype)
        return keep(jnp.einsum("bs,bsm->bm", weights, memory)), weights
