"""The prediction and attention losses, and the accuracies and box errors that the same forward pass gives."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from jtrain.contract.recipe import Batch
from jtrain.contract.terms import Term, Terms
from jtrain.recipes.layout.config import LossConfig
from jtrain.recipes.layout.data.grid import END, FIRST_CLASS, PAD
from jtrain.recipes.layout.models.model import LayoutModel, WhatOutput, WhereOutput

COLUMNS = ("class", "cell", "scale", "ratio")
COORDINATES = ("x", "y", "width", "height")

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def prediction_terms(
    model: LayoutModel, what: WhatOutput, where: WhereOutput, batch: Batch, weights: LossConfig
) -> Terms:
    """Return the losses on class, position and size. The accuracies and squared errors are terms of weight 0."""
    rows, grid = batch["rows"], model.grid
    is_step, is_object = (batch["mask"][:, None] & (rows[..., 0] >= least) for least in (END, FIRST_CLASS))
    masks = jnp.stack([is_step, *[is_object] * 3], -1)
    if model.config.head == "box":
        boxes = where.boxes(grid)
        bins = grid.quantise(boxes)
        error_weights = jnp.array([weights.position_weight] * 2 + [weights.scale_weight] * 2)
        terms = {
            "class_loss": Term.of(_cross_entropy(what.logits, rows[..., 0]), is_step, weights.class_weight),
            "box_loss": Term.of((jnp.square(boxes - batch["boxes"]) * error_weights).sum(-1), is_object),
        }
    else:
        logits = what.logits, where.cell_logits, *where.size_logits(rows[..., 1])
        bins = jnp.stack([part.argmax(-1) for part in logits[1:]], -1)
        boxes = grid.boxes(bins)
        losses = jnp.stack([_cross_entropy(part, rows[..., column]) for column, part in enumerate(logits)], -1)
        losses *= jnp.array([weights.class_weight, weights.position_weight, weights.scale_weight, weights.ratio_weight])
        terms = {"prediction_loss": Term.of(losses, masks)}
    is_correct = jnp.concatenate([what.logits.argmax(-1, keepdims=True), bins], -1) == rows
    errors = jnp.square(boxes - batch["boxes"])
    terms |= {f"{name}_accuracy": Term.of(is_correct[..., n], masks[..., n], 0) for n, name in enumerate(COLUMNS)}
    return terms | {f"{name}_mse": Term.of(errors[..., n], is_object, 0) for n, name in enumerate(COORDINATES)}


def inventory_term(logits: Float[Array, "b classes counts"], batch: Batch, weight: float) -> Term:
    """Return the cross-entropy of whether each scene has more than 0, 1, ... objects of each class."""
    _, classes, counts = logits.shape
    totals = jax.nn.one_hot(batch["rows"][..., 0], classes).sum(1)
    losses = optax.sigmoid_binary_cross_entropy(logits, totals[..., None] > jnp.arange(counts))
    return Term.of(losses[:, FIRST_CLASS:].sum((1, 2)), batch["mask"], weight)


def attention_terms(what: WhatOutput, batch: Batch, weights: LossConfig) -> Terms:
    """Return the losses that spread attention evenly over the tokens, and point the end step at the last token.

    The total attention is fixed, so a target of 1 for each token has the same gradient as a target of an equal share.
    """
    log_attention, classes, mask = what.log_attention, batch["rows"][..., 0], batch["mask"]
    received = (jnp.exp(log_attention) * (classes != PAD)[..., None]).sum(1)
    positions, last = jnp.arange(received.shape[1]), batch["length"][:, None] - 1
    at_end = jnp.where((classes == END)[..., None] & (positions == last)[:, None], log_attention, 0).sum((1, 2))
    terms = {
        "attention_loss": Term.of(jnp.square(received - (positions <= last)).sum(1), mask, weights.attention_weight),
        "end_loss": Term.of(-at_end, mask, weights.end_weight),
    }
    return {name: term for name, term in terms.items() if term.weight}
