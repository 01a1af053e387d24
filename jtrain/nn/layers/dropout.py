"""Dropout with a cheap source of random bits."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray, UInt32


class Dropout(nn.Module):
    """Like Flax's dropout, but each element's random bits are a hash of its position and the key.

    XLA fuses the hash into the surrounding arithmetic. JAX's Threefry generator is slow on a CPU, both to compile and
    to run.
    """

    rate: float

    @nn.compact
    def __call__(self, x: Float[Array, "*shape"], *, training: bool) -> Float[Array, "*shape"]:
        if not training or self.rate == 0:
            return x
        keep = _hashed_bits(self.make_rng("dropout"), x.shape) >= jnp.uint32(self.rate * 2**32)
        return jnp.where(keep, x * (1 / (1 - self.rate)), 0)


def _hashed_bits(key: PRNGKeyArray, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    first, second = jax.random.key_data(key)[:2]
    bits = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + first
    # MurmurHash3's finaliser. The key's second word is mixed in halfway, so that two keys do not give shifted masks.
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13) ^ second) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
