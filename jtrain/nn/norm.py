"""Batch normalisation that leaves padding out."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jtrain.nn.collectives import sum_over_devices

EPSILON = 1e-5
"""PyTorch's, for BatchNorm and LayerNorm alike."""


class BatchNorm(nn.Module):
    """Takes its statistics over the real positions of all devices. The running variance is unbiased, as PyTorch's."""

    new_batch_weight: float = 0.1
    epsilon: float = EPSILON

    @nn.compact
    def __call__(
        self, x: Float[Array, "*positions c"], mask: Bool[Array, "*#positions"], *, training: bool
    ) -> Float[Array, "*positions c"]:
        channels = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (channels,))
        running_variance = self.variable("batch_stats", "variance", jnp.ones, (channels,))
        mean, variance = running_mean.value, running_variance.value
        wide = x.astype(jnp.float32)
        if training:
            weights = jnp.broadcast_to(mask, x.shape[:-1]).astype(jnp.float32)[..., None]
            axes = tuple(range(x.ndim - 1))
            count = sum_over_devices(weights.sum())
            mean = sum_over_devices((wide * weights).sum(axes)) / jnp.maximum(count, 1)
            variance = sum_over_devices((jnp.square(wide - mean) * weights).sum(axes)) / jnp.maximum(count, 1)
            # A batch that is all padding, or a single value, says nothing of the variance.
            share = jnp.where(count > 1, self.new_batch_weight, 0)
            unbiased = variance * count / jnp.maximum(count - 1, 1)
            running_mean.value += share * (mean - running_mean.value)
            running_variance.value += share * (unbiased - running_variance.value)
        return ((wide - mean) * (scale * lax.rsqrt(variance + self.epsilon)) + bias).astype(x.dtype)
