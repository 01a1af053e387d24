"""The loop over time of one LSTM, or of a stack of them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jtrain.nn.cpu_kernels.linear import project
from jtrain.nn.cpu_kernels.lstm import Gates, GateSequence, Kernel, Outputs, lstm_cell, lstm_scan
from jtrain.nn.lean_scan import Keep, deferred_scan

States = tuple[Float[Array, "layers b d"], Float[Array, "layers b d"]]
"""Every layer's hidden state and cell state."""


class UpperLayer(NamedTuple):
    """An LSTM whose input is the output of another of its size."""

    input_kernel: Kernel
    state_kernel: Kernel
    bias: Float[Array, " 4*d"]
    dropout: Outputs | None
    """The factors that multiply its input. Either all layers of a stack have them, or none does."""


def run_lstm_stack(projected: GateSequence, bias: Gates, kernel: Kernel, above: Sequence[UpperLayer]) -> Outputs:
    """Return the top layer's outputs. The first three arguments are the first layer's, as in `lstm_scan`."""
    return lax.platform_dependent(projected, bias, kernel, above, cpu=layer_by_layer, default=wavefront)


def layer_by_layer(projected: GateSequence, bias: Gates, kernel: Kernel, above: Sequence[UpperLayer]) -> Outputs:
    """Run each layer over the whole sequence in turn. This makes the largest products, which suits a CPU."""
    x = lstm_scan(projected, bias, kernel)
    for layer in above:
        x = x if layer.dropout is None else x * layer.dropout
        x = lstm_scan(project(x, layer.input_kernel), jnp.broadcast_to(layer.bias, bias.shape), layer.state_kernel)
    return x


def wavefront(projected: GateSequence, bias: Gates, kernel: Kernel, above: Sequence[UpperLayer]) -> Outputs:
    """Run all layers in one loop, each a step behind the one below it, so that every kernel serves them all."""
    length, layers = projected.shape[0], 1 + len(above)
    kernels = jnp.stack([kernel, *(x.state_kernel for x in above), *(x.input_kernel for x in above)])
    biases = jnp.stack([bias, *(jnp.broadcast_to(x.bias, bias.shape) for x in above)])

    def delay(sequence: Float[Array, "s b n"], steps: int) -> Float[Array, "trips b n"]:
        return jnp.pad(sequence, ((steps, len(above) - steps), (0, 0), (0, 0)))

    def step(states: States, inputs: tuple, keep: Keep) -> tuple[States, Float[Array, "b d"]]:
        hidden, cell = states
        first_input, has_begun, dropout = inputs
        below = hidden[:-1] if dropout is None else hidden[:-1] * dropout
        from_state, from_below = jnp.split(jnp.concatenate([hidden, below]) @ kernels, [layers])
        gates = keep(from_state + jnp.concatenate([first_input[None], from_below]) + biases)
        hidden, cell = (jnp.where(has_begun[:, None, None], x, 0) for x in lstm_cell(gates, cell))
        return (hidden, cell), hidden[-1]

    has_begun = jnp.arange(length + len(above))[:, None] >= jnp.arange(layers)
    factors = [delay(x.dropout, depth) for depth, x in enumerate(above, 1) if x.dropout is not None]
    inputs = delay(projected, 0), has_begun, jnp.stack(factors, 1) if factors else None
    zeros = jnp.zeros((layers, bias.shape[0], len(kernel)), projected.dtype)
    return deferred_scan(step, (zeros, zeros), inputs)[len(above) :]
