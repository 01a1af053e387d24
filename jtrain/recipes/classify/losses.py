"""The classification loss, and the log-odds that each kind of head implies.

There are three kinds of head: a softmax over mutually exclusive classes, a sigmoid for each finding, and, with
`loss.uncertain=three_class`, a softmax over (uncertain, negative, positive) for each finding.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int

from jtrain.contract.terms import Term
from jtrain.nn.decoding.ensembles import log_mean
from jtrain.recipes.classify.data.dataset import MISSING, UNCERTAIN


def log_odds(logits: Float[Array, "*b outputs"], exclusive: bool, uncertain: str) -> Float[Array, "*b tasks"]:
    """Return the log-odds of each task, whatever the kind of head."""
    if exclusive:
        others = ~jnp.eye(logits.shape[-1], dtype=bool)
        return logits - jax.nn.logsumexp(logits[..., None, :], axis=-1, where=others)
    if uncertain == "three_class":
        return logits[..., 2::3] - logits[..., 1::3]  # Each task has (uncertain, negative, positive).
    return logits


def mean_log_odds(members: Sequence[Float[Array, "*b tasks"]]) -> Float[Array, "*b tasks"]:
    """Return the log-odds of the members' mean probability, with no loss of digits near 0 or 1."""
    if len(members) == 1:
        return members[0]
    return log_mean([jax.nn.log_sigmoid(x) for x in members]) - log_mean([jax.nn.log_sigmoid(-x) for x in members])


def balanced_weights(counts: Int[np.ndarray, "tasks 2"], exclusive: bool) -> list[float]:
    """Return the weights under which all classes count alike, or each finding's positives count as its negatives do.

    `counts` has each task's negatives and positives. A task that lacks either gets a weight of 1.
    """
    negatives, positives = counts.T
    wanted = positives.sum() / np.count_nonzero(positives) if exclusive else negatives
    return np.where(counts.all(1), wanted / np.maximum(positives, 1), 1).tolist()


def classification_loss(
    logits: Float[Array, "b outputs"],
    labels: Float[Array, "b tasks"],
    weights: Float[Array, " b"],
    exclusive: bool,
    uncertain: str,
    smoothing: float = 0.0,
    class_weights: Sequence[float] | float = 1.0,
) -> Term:
    """Return the cross-entropy, summed over the known labels with each example's weight.

    `exclusive` says that the tasks are classes. `uncertain` is the config's `loss.uncertain`. `class_weights` are as
    PyTorch's `weight` for classes, and as its `pos_weight` for findings.
    """
    of_tasks = jnp.asarray(class_weights, jnp.float32)
    if exclusive:
        losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(labels, smoothing) * of_tasks)
        # As in PyTorch, the mean is over the weights of the true classes.
        count = (weights * (labels * of_tasks).sum(1)).sum()
        return Term(jnp.where(weights > 0, losses * weights, 0).sum(), count)
    if uncertain == "three_class":
        targets = optax.smooth_labels(jax.nn.one_hot((labels - UNCERTAIN).astype(int), 3), smoothing)
        losses = optax.softmax_cross_entropy(logits.reshape(targets.shape), targets.at[..., 2].mul(of_tasks))
        known = labels != MISSING
    else:
        labels = jnp.where(labels == UNCERTAIN, {"ignore": UNCERTAIN, "zeros": 0, "ones": 1}[uncertain], labels)
        targets = labels * (1 - smoothing) + smoothing / 2
        losses = -of_tasks * targets * jax.nn.log_sigmoid(logits) - (1 - targets) * jax.nn.log_sigmoid(-logits)
        known = labels >= 0
    counted = weights[:, None] * known
    return Term(jnp.where(counted > 0, losses * counted, 0).sum(), counted.sum())
