"""The classification loss, and the log-odds that each kind of head implies.

There are three kinds of head: a softmax over mutually exclusive classes, a sigmoid for each finding, and, with
`loss.uncertain=three_class`, a softmax over (uncertain, negative, positive) for each finding.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Float

from jtrain.contract.terms import Term
from jtrain.recipes.classify.data.dataset import MISSING, UNCERTAIN


def log_odds(logits: Float[Array, "*b outputs"], exclusive: bool, uncertain: str) -> Float[Array, "*b tasks"]:
    """Return the log-odds of each task, whatever the kind of head."""
    if exclusive:
        others = ~jnp.eye(logits.shape[-1], dtype=bool)
        return logits - jax.nn.logsumexp(logits[..., None, :], axis=-1, where=others)
    if uncertain == "three_class":
        return logits[..., 2::3] - logits[..., 1::3]  # Each task has (uncertain, negative, positive).
    return logits


def classification_loss(
    logits: Float[Array, "b outputs"],
    labels: Float[Array, "b tasks"],
    weights: Float[Array, " b"],
    exclusive: bool,
    uncertain: str,
) -> Term:
    """Return the cross-entropy, summed over the known labels with each example's weight.

    `exclusive` says that the tasks are classes. `uncertain` is the config's `loss.uncertain`.
    """
    if exclusive:
        losses, known = optax.softmax_cross_entropy(logits, labels)[:, None], jnp.ones((1, 1), bool)
    elif uncertain == "three_class":
        targets = jax.nn.one_hot((labels - UNCERTAIN).astype(int), 3)
        losses, known = optax.softmax_cross_entropy(logits.reshape(targets.shape), targets), labels != MISSING
    else:
        labels = jnp.where(labels == UNCERTAIN, {"ignore": UNCERTAIN, "zeros": 0, "ones": 1}[uncertain], labels)
        losses, known = optax.sigmoid_binary_cross_entropy(logits, labels), labels >= 0
    counted = weights[:, None] * known
    return Term(jnp.where(counted > 0, losses * counted, 0).sum(), counted.sum())
