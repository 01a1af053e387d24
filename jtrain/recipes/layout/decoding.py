"""A layout from a sentence, in one scan that paints as it goes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from jtrain.core.recipe import Variables
from jtrain.recipes.layout.encoders import Text
from jtrain.recipes.layout.model import LayoutModel, Memory, first_row


class Composed(NamedTuple):
    """All steps, those after the end too. The layout ends before the first reserved class."""

    rows: Int[Array, "b t 4"]
    boxes: Float[Array, "b t 4"]
    class_probabilities: Float[Array, "b t classes"]
    what_attention: Float[Array, "b t s"]
    where_attention: Float[Array, "b t s"]


def compose(
    model: LayoutModel,
    variables: Variables,
    text: Text,
    steps: int,
    temperature: float = 0.0,
    keys: PRNGKeyArray | None = None,
) -> Composed:
    """Take the likeliest choices or, at a `temperature` above 0, draw them with a key for each example."""

    def call(method: str, *arguments: Any) -> Any:
        return model.apply(variables, text, *arguments, method=method)

    def advance(carry: tuple[Int[Array, "b 1 4"], Memory], step: Int[Array, ""]) -> tuple[tuple, Composed]:
        def pick(logits: Float[Array, "b 1 n"], column: int) -> Int[Array, "b 1"]:
            if keys is None or not temperature:
                return logits.argmax(-1)
            own = jax.vmap(jax.random.fold_in, (0, None))(keys, 4 * step + column)
            return jax.vmap(jax.random.categorical)(own, (logits - logits.max(-1, keepdims=True)) / temperature)

        what, memory = call("choose", *carry)
        classes = pick(what.logits, 0)
        where = call("place", what, classes)
        if model.has_box_head:
            boxes = where.boxes(model.grid)
            bins = model.grid.quantise(boxes)
        else:
            cell = pick(where.cell_logits, 1)
            scales, ratios = where.size_logits(cell)
            bins = jnp.stack([cell, pick(scales, 2), pick(ratios, 3)], -1)
            boxes = model.grid.boxes(bins)
        rows = jnp.concatenate([classes[..., None], bins], -1)
        attention = jnp.exp(what.log_attention), jnp.exp(where.log_attention)
        return (rows, memory), Composed(rows, boxes, jax.nn.softmax(what.logits), *attention)

    _, composed = lax.scan(advance, (first_row(len(text.mask)), call("begin", steps)), jnp.arange(steps))
    return jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), composed)
