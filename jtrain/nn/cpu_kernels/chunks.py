"""Processing a batch in equal chunks, so that an operation's temporary arrays stay in the CPU's cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

CHUNK_BYTES = 12 * 2**20
"""Temporaries above this size fall out of the last-level cache."""


def count_chunks(batch_size: int, temporary_bytes: float) -> int:
    """Return the fewest equal chunks whose temporaries fit the cache, given their size for the whole batch."""
    divisors = (n for n in range(1, batch_size) if batch_size % n == 0)
    return next((n for n in divisors if temporary_bytes <= n * CHUNK_BYTES), batch_size)


def split_batch(x: Float[Array, "b *example"], chunks: int) -> Float[Array, "chunks n *example"]:
    return x.reshape(chunks, -1, *x.shape[1:])


def sum_over_chunks(
    function: Callable[[Array, Array], Array], x: Float[Array, "b *in"], cotangent: Float[Array, "b *out"], chunks: int
) -> Float[Array, "..."]:
    """Accumulate a kernel's gradient: add up `function(x, cotangent)` over the chunks of the batch."""
    if chunks == 1:
        return function(x, cotangent)
    zeros = jnp.zeros_like(jax.eval_shape(function, x, cotangent))
    parts = split_batch(x, chunks), split_batch(cotangent, chunks)
    return lax.scan(lambda total, part: (total + function(*part), None), zeros, parts)[0]
