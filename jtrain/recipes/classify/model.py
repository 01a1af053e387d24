"""A backbone under one linear layer, and what its outputs mean."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float

from jtrain.core.terms import Term
from jtrain.nn.backbones import Backbone
from jtrain.recipes.classify.labelled import MISSING, UNCERTAIN


class Classifier(nn.Module):
    backbone: Backbone
    outputs: int

    def setup(self) -> None:
        self.head = nn.Dense(self.outputs, kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"))

    def __call__(
        self, images: Float[Array, "b h w 3"], real: Bool[Array, " b"], *, training: bool
    ) -> tuple[Float[Array, "b outputs"], Float[Array, "b rows columns outputs"]]:
        """Return the logits, and the class activation maps of which they are the means."""
        maps = self.backbone(images, real, training=training).astype(jnp.float32)
        return self.head(maps.mean((1, 2))), self.head(maps)


def log_odds(logits: Float[Array, "*b outputs"], exclusive: bool, uncertain: str) -> Float[Array, "*b tasks"]:
    """Return the logit of each task's probability, under any head."""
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
