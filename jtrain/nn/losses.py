"""Sequence losses. Each returns one value for each position or example, for the caller to mask and sum."""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int


def smoothed_cross_entropy(
    logits: Float[Array, "*shape v"], targets: Int[Array, "*shape"], smoothing: float, padding_id: int
) -> Float[Array, "*shape"]:
    """Cross-entropy against `1 - smoothing` on the target, 0 on the padding id, and equal shares on the others."""
    size = logits.shape[-1]
    others = jnp.where(jnp.arange(size) == padding_id, 0, smoothing / (size - 2))
    weights = jnp.where(jnp.arange(size) == targets[..., None], 1 - smoothing, others)
    return -(weights * jax.nn.log_softmax(logits.astype(jnp.float32))).sum(-1)


def ctc_loss(
    logits: Float[Array, "b s v"],
    frame_mask: Bool[Array, "b s"],
    labels: Int[Array, "b t"],
    label_mask: Bool[Array, "b t"],
    blank_id: int,
) -> tuple[Float[Array, " b"], Bool[Array, " b"]]:
    """Return each row's CTC loss, and whether its label fits its frames at all.

    A row that does not fit gets 0. Optax alone would give it about 1e5, which swamps the batch.
    """
    repeats = (labels[:, 1:] == labels[:, :-1]) & label_mask[:, 1:]
    fits = label_mask.sum(1) + repeats.sum(1) <= frame_mask.sum(1)
    frame_padding, label_padding = (~frame_mask).astype(jnp.float32), (~label_mask).astype(jnp.float32)
    losses = optax.ctc_loss(logits.astype(jnp.float32), frame_padding, labels, label_padding, blank_id=blank_id)
    return jnp.where(fits, losses, 0), fits
