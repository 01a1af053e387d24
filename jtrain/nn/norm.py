"""Batch normalisation that leaves padding out."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jtrain.nn.collectives import sum_over_devices

EPSILON = 1e-5
"""PyTorch's, for BatchNorm and LayerNorm alike."""


class Moments(NamedTuple):
    """Of the real positions of all devices."""

    mean: Float[Array, " c"]
    variance: Float[Array, " c"]
    size: Float[Array, " c"]

    @classmethod
    def of(cls, x: Float[Array, "*positions c"], mask: Bool[Array, "*#positions"]) -> "Moments":
        """Axes along which the mask does not vary are summed first, so that it is never made as large as `x`.

        The variance comes from the same one pass, so it loses digits where the mean is hundreds of deviations from 0.
        """
        mask = jnp.expand_dims(mask, (*range(x.ndim - 1 - jnp.ndim(mask)), -1))
        shared = tuple(axis for axis in range(x.ndim - 1) if mask.shape[axis] == 1)
        wide, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
        sums = [jnp.where(mask, part.sum(shared, keepdims=True), 0).sum(axes) for part in (wide, jnp.square(wide))]
        size = mask.sum(dtype=jnp.float32) * math.prod(x.shape[axis] for axis in shared)
        (total, squares), size = sum_over_devices((sums, size))
        mean = total / jnp.maximum(size, 1)
        return cls(mean, jnp.maximum(squares / jnp.maximum(size, 1) - jnp.square(mean), 0), jnp.full_like(mean, size))

    def join(self, other: "Moments") -> "Moments":
        """Return those of both arrays side by side."""
        return Moments(*map(jnp.concatenate, zip(self, other, strict=True)))


class BatchNorm(nn.Module):
    """Takes its statistics over the real positions of all devices. The running variance is unbiased, as PyTorch's."""

    new_batch_weight: float = 0.1
    epsilon: float = EPSILON

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "*positions c"],
        mask: Bool[Array, "*#positions"],
        *,
        training: bool,
        moments: Moments | None = None,
    ) -> Float[Array, "*positions c"]:
        """`moments` are those of `x`, where the caller has them already."""
        channels = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (channels,))
        running_variance = self.variable("batch_stats", "variance", jnp.ones, (channels,))
        mean, variance = running_mean.value, running_variance.value
        if training:
            mean, variance, size = moments or Moments.of(x, mask)
            # A batch that is all padding, or a single value, says nothing of the variance.
            share = jnp.where(size > 1, self.new_batch_weight, 0)
            running_mean.value += share * (mean - running_mean.value)
            running_variance.value += share * (variance * size / jnp.maximum(size - 1, 1) - running_variance.value)
        # As one product and one sum, the gradient needs no centred copy of the input.
        gain = scale * lax.rsqrt(variance + self.epsilon)
        return (x.astype(jnp.float32) * gain + (bias - mean * gain)).astype(x.dtype)
