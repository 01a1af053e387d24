"""The three losses, with the accuracies and box errors of the same pass."""

import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int
from ml_collections import ConfigDict

from jtrain.core.recipe import Batch
from jtrain.core.terms import Term, Terms
from jtrain.recipes.layout.encoders import Text
from jtrain.recipes.layout.grid import END, FIRST_CLASS, PAD
from jtrain.recipes.layout.model import LayoutModel, What, Where

COLUMNS = ("class", "cell", "scale", "ratio")
SIDES = ("x", "y", "width", "height")

_cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def prediction_terms(model: LayoutModel, what: What, where: Where, batch: Batch, weights: ConfigDict) -> Terms:
    rows, grid = batch["rows"], model.grid
    is_step, is_object = (batch["mask"][:, None] & (rows[..., 0] >= least) for least in (END, FIRST_CLASS))
    masks = jnp.stack([is_step, *[is_object] * 3], -1)
    if model.has_box_head:
        boxes = where.boxes(grid)
        bins = grid.quantise(boxes)
        side_weights = jnp.array([weights.position_weight] * 2 + [weights.scale_weight] * 2)
        terms = {
            "class_loss": Term.of(_cross_entropy(what.logits, rows[..., 0]), is_step, weights.class_weight),
            "box_loss": Term.of((jnp.square(boxes - batch["boxes"]) * side_weights).sum(-1), is_object),
        }
    else:
        logits = what.logits, where.cell_logits, *where.size_logits(rows[..., 1])
        bins = jnp.stack([part.argmax(-1) for part in logits[1:]], -1)
        boxes = grid.boxes(bins)
        costs = jnp.stack([_cross_entropy(part, rows[..., column]) for column, part in enumerate(logits)], -1)
        costs *= jnp.array([weights.class_weight, weights.position_weight, weights.scale_weight, weights.ratio_weight])
        terms = {"prediction_loss": Term.of(costs, masks)}
    is_right = jnp.concatenate([what.logits.argmax(-1, keepdims=True), bins], -1) == rows
    errors = jnp.square(boxes - batch["boxes"])
    terms |= {f"{name}_accuracy": Term.of(is_right[..., n], masks[..., n], 0) for n, name in enumerate(COLUMNS)}
    return terms | {f"{name}_mse": Term.of(errors[..., n], is_object, 0) for n, name in enumerate(SIDES)}


def attention_terms(
    log_attention: Float[Array, "b t s"],
    text: Text,
    classes: Int[Array, "b t"],
    mask: Bool[Array, " b"],
    weights: ConfigDict,
) -> Terms:
    """Ask that the steps share their attention out evenly, and that the last one attends to the sentence's end.

    The steps' attention has a fixed total, so aiming each token at 1 gives the gradient of aiming it at its share.
    """
    received = (jnp.exp(log_attention) * (classes != PAD)[..., None]).sum(1)
    is_last_token = jnp.arange(text.mask.shape[1]) == text.mask.sum(1, keepdims=True) - 1
    at_end = jnp.where((classes == END)[..., None] & is_last_token[:, None], log_attention, 0).sum((1, 2))
    terms = {
        "attention_loss": Term.of(jnp.square(received - text.mask).sum(1), mask, weights.attention_weight),
        "end_loss": Term.of(-at_end, mask, weights.end_weight),
    }
    return {name: term for name, term in terms.items() if term.weight}
