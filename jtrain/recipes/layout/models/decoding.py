"""Autoregressive decoding of a layout, one object at each step of a scan."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from jtrain.nn.decoding.ensembles import log_mean, mean_logits
from jtrain.recipes.layout.data.grid import END, FIRST_CLASS
from jtrain.recipes.layout.models.encoders import EncoderOutput
from jtrain.recipes.layout.models.model import DecoderState, LayoutModel, WhatOutput, start_row
from jtrain.storage.weights import Variables

_EVEN_CHANCE = 0.5


class Decoded(NamedTuple):
    """The outputs of every step, even those after the end. The layout ends before the first reserved class."""

    rows: Int[Array, "b t 4"]
    boxes: Float[Array, "b t 4"]
    class_probabilities: Float[Array, "b t classes"]
    what_attention: Float[Array, "b t s"]
    where_attention: Float[Array, "b t s"]


class Reader(NamedTuple):
    """A model with its variables, and its encoding of the sentences."""

    model: LayoutModel
    variables: Variables
    text: EncoderOutput


def decode(
    readers: Sequence[Reader],
    steps: int,
    temperature: float = 0.0,
    keys: PRNGKeyArray | None = None,
    threshold: float | None = None,
) -> Decoded:
    """Decode greedily or, if `temperature` is above 0, sample with one of `keys` for each example.

    Several readers' probabilities are averaged at each choice, and the attention is the first one's. With a
    `threshold`, the layout ends when no class is likelier than that.
    """
    config, grid = readers[0].model.config, readers[0].model.grid
    if threshold is None and config.inventory:
        threshold = _EVEN_CHANCE

    def decode_step(carry: tuple[Int[Array, "b 1 4"], Sequence[DecoderState]], step: Array) -> tuple[tuple, Decoded]:
        def pick(logits: Float[Array, "b 1 n"], column: int) -> Int[Array, "b 1"]:
            if keys is None or not temperature:
                return logits.argmax(-1)
            step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, 4 * step + column)
            return jax.vmap(jax.random.categorical)(step_keys, (logits - logits.max(-1, keepdims=True)) / temperature)

        previous, states = carry
        models = [x.model.bind(x.variables) for x in readers]  # Flax does not let a bound module enter a scan.
        texts = [x.text for x in readers]
        advanced = [x.predict_what(text, previous, state) for x, text, state in zip(models, texts, states, strict=True)]
        whats, states = zip(*advanced, strict=True)
        scores = log_mean([*map(_class_scores, models, texts, whats, states)])
        if threshold is None:
            classes = pick(scores, 0)
        else:
            of_objects = scores.at[..., :FIRST_CLASS].set(-jnp.inf)
            classes = jnp.where(jnp.exp(of_objects.max(-1)) > threshold, pick(of_objects, 0), END)
        wheres = [model.where(what, classes, text) for model, what, text in zip(models, whats, texts, strict=True)]
        if config.head == "box":
            boxes = jnp.stack([where.boxes(grid) for where in wheres]).mean(0)
            bins = grid.quantise(boxes)
        else:
            cell = pick(mean_logits([where.cell_logits for where in wheres]), 1)
            scales, ratios = map(mean_logits, zip(*(where.size_logits(cell) for where in wheres), strict=True))
            bins = jnp.stack([cell, pick(scales, 2), pick(ratios, 3)], -1)
            boxes = grid.boxes(bins)
        rows = jnp.concatenate([classes[..., None], bins], -1)
        attention = jnp.exp(whats[0].log_attention), jnp.exp(wheres[0].log_attention)
        return (rows, list(states)), Decoded(rows, boxes, jnp.exp(scores), *attention)

    initial = start_row(len(readers[0].text.mask)), [x.model.initial_state(x.text, steps) for x in readers]
    _, decoded = lax.scan(decode_step, initial, jnp.arange(steps))
    return jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), decoded)


def _class_scores(
    model: LayoutModel, text: EncoderOutput, what: WhatOutput, state: DecoderState
) -> Float[Array, "b 1 classes"]:
    """Return the log-probability that each class comes next or, by an inventory, that the scene has one more of it."""
    if not model.config.inventory:
        return jax.nn.log_softmax(what.logits)
    placed = jax.nn.one_hot(state.rows[..., 0], model.classes, dtype=jnp.int32).sum(1)
    scores = jax.nn.log_sigmoid(model.predict_inventory(text))
    return jnp.take_along_axis(scores, placed[..., None], 2, mode="fill", fill_value=-jnp.inf).swapaxes(1, 2)
