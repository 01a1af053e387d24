"""Autoregressive decoding of a layout, one object at each step of a scan."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from jtrain.recipes.layout.models.encoders import EncoderOutput
from jtrain.recipes.layout.models.model import DecoderState, LayoutModel, start_row
from jtrain.storage.weights import Variables


class Decoded(NamedTuple):
    """The outputs of every step, even those after the end. The layout ends before the first reserved class."""

    rows: Int[Array, "b t 4"]
    boxes: Float[Array, "b t 4"]
    class_probabilities: Float[Array, "b t classes"]
    what_attention: Float[Array, "b t s"]
    where_attention: Float[Array, "b t s"]


def decode(
    model: LayoutModel,
    variables: Variables,
    text: EncoderOutput,
    steps: int,
    temperature: float = 0.0,
    keys: PRNGKeyArray | None = None,
) -> Decoded:
    """Decode greedily or, if `temperature` is above 0, sample with one of `keys` for each example."""

    def decode_step(carry: tuple[Int[Array, "b 1 4"], DecoderState], step: Int[Array, ""]) -> tuple[tuple, Decoded]:
        def pick(logits: Float[Array, "b 1 n"], column: int) -> Int[Array, "b 1"]:
            if keys is None or not temperature:
                return logits.argmax(-1)
            step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 4 * step + column)
            return jax.vmap(jax.random.categorical)(step_keys, (logits - logits.max(-1, keepdims=True)) / temperature)

        bound = model.bind(variables)  # Flax does not let a bound module enter a scan from outside.
        what, state = bound.predict_what(text, *carry)
        classes = pick(what.logits, 0)
        where = bound.where(what, classes, text)
        if model.config.head == "box":
            boxes = where.boxes(model.grid)
            bins = model.grid.quantise(boxes)
        else:
            cell = pick(where.cell_logits, 1)
            scales, ratios = where.size_logits(cell)
            bins = jnp.stack([cell, pick(scales, 2), pick(ratios, 3)], -1)
            boxes = model.grid.boxes(bins)
        rows = jnp.concatenate([classes[..., None], bins], -1)
        attention = jnp.exp(what.log_attention), jnp.exp(where.log_attention)
        return (rows, state), Decoded(rows, boxes, jax.nn.softmax(what.logits), *attention)

    _, decoded = lax.scan(decode_step, (start_row(len(text.mask)), model.initial_state(text, steps)), jnp.arange(steps))
    return jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), decoded)
