"""Batch normalisation that ignores padding."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jtrain.nn.collectives import sum_over_devices

EPSILON = 1e-5
"""PyTorch's default for both BatchNorm and LayerNorm."""

Activations = Float[Array, "*positions c"]
Mask = Bool[Array, "*#positions"]


class Moments(NamedTuple):
    """Each channel's mean, biased variance and number of values, over the unmasked positions on all devices."""

    mean: Float[Array, " c"]
    variance: Float[Array, " c"]
    size: Float[Array, " c"]

    @classmethod
    def compute(cls, x: Activations, mask: Mask) -> "Moments":
        """Compute the moments of `x` in one pass.

        Axes along which the mask is constant are summed first, so the mask is never broadcast to the size of `x`. The
        one-pass variance loses digits if the mean is hundreds of standard deviations from 0.
        """
        mask = jnp.expand_dims(mask, (*range(x.ndim - 1 - jnp.ndim(mask)), -1))
        broadcast_axes = tuple(axis for axis in range(x.ndim - 1) if mask.shape[axis] == 1)
        x, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
        sums = [jnp.where(mask, part.sum(broadcast_axes, keepdims=True), 0).sum(axes) for part in (x, jnp.square(x))]
        size = mask.sum(dtype=jnp.float32) * math.prod(x.shape[axis] for axis in broadcast_axes)
        (total, squares), size = sum_over_devices((sums, size))
        mean = total / jnp.maximum(size, 1)
        return cls(mean, jnp.maximum(squares / jnp.maximum(size, 1) - jnp.square(mean), 0), jnp.full_like(mean, size))

    def concat(self, other: "Moments") -> "Moments":
        """Return the moments of the two arrays concatenated along the channels."""
        return Moments(*map(jnp.concatenate, zip(self, other, strict=True)))


class BatchNorm(nn.Module):
    """Batch normalisation over the unmasked positions on all devices.

    As in PyTorch, the running variance is unbiased, and `momentum` is the weight of the new batch. (In Flax it is the
    weight of the old value.)
    """

    momentum: float = 0.1
    epsilon: float = EPSILON

    @nn.compact
    def __call__(self, x: Activations, mask: Mask, *, training: bool, moments: Moments | None = None) -> Activations:
        """Normalise `x`. A caller that has already computed its `moments` can pass them in."""
        channels = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (channels,))
        running_variance = self.variable("batch_stats", "variance", jnp.ones, (channels,))
        mean, variance = running_mean.value, running_variance.value
        if training:
            mean, variance, size = moments or Moments.compute(x, mask)
            # A batch with fewer than two real values has no variance, so it does not update the running statistics.
            momentum = jnp.where(size > 1, self.momentum, 0)
            running_mean.value += momentum * (mean - running_mean.value)
            running_variance.value += momentum * (variance * size / jnp.maximum(size - 1, 1) - running_variance.value)
        # Written as one multiply and one add, so that the gradient needs no centred copy of the input.
        gain = scale * lax.rsqrt(variance + self.epsilon)
        return (x.astype(jnp.float32) * gain + (bias - mean * gain)).astype(x.dtype)
