"""Compiled decoders. The stepwise ones are one `while_loop`, which ends as soon as every row has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

Cache = Any
"""A pytree of arrays with one row for each hypothesis."""

NextLogits = Callable[[Int[Array, " rows"], Int[Array, ""], Cache], tuple[Float[Array, "rows v"], Cache]]
"""Takes the previous tokens, their position and the cache; returns the next tokens' logits and the new cache."""


class Decoded(NamedTuple):
    """Tokens with their probabilities. Both are 0 past a row's length, which counts its end token if it has one."""

    tokens: Int[Array, "b t"]
    probabilities: Float[Array, "b t"]
    lengths: Int[Array, " b"]
    truncated: Bool[Array, " b"]


class _Search(NamedTuple):
    position: Int[Array, ""]
    previous: Int[Array, " rows"]
    running: Bool[Array, " rows"]
    result: Decoded
    cache: Cache


def greedy(
    next_logits: NextLogits, cache: Cache, limits: Int[Array, " b"], max_length: int, start_id: int, end_id: int
) -> Decoded:
    """Take the likeliest token at each step. A row stops at `end_id`, or after its limit (at most `max_length`)."""

    def advance(search: _Search) -> _Search:
        logits, cache = next_logits(search.previous, search.position, search.cache)
        probabilities = jax.nn.softmax(logits.astype(jnp.float32))
        return _emit(search._replace(cache=cache), probabilities.argmax(-1), probabilities.max(-1), limits, end_id)

    return lax.while_loop(
        lambda search: search.running.any(), advance, _begin(cache, limits, max_length, start_id)
    ).result


def beam_search(
    next_logits: NextLogits,
    cache: Cache,
    limits: Int[Array, " b"],
    max_length: int,
    start_id: int,
    end_id: int,
    width: int,
) -> Decoded:
    """Find each row's likeliest sequence, by summed log-probability, among `width` hypotheses.

    `next_logits` and `cache` work on `b * width` rows, with each example's hypotheses side by side.
    """
    batch = len(limits)
    limits = jnp.repeat(limits, width)
    leaders = jnp.arange(batch) * width

    def advance(carry: tuple[_Search, Float[Array, " rows"]]) -> tuple[_Search, Float[Array, " rows"]]:
        search, scores = carry
        logits, cache = next_logits(search.previous, search.position, search.cache)
        size = logits.shape[-1]
        # A finished hypothesis has one continuation, at no cost, so it competes with its score unchanged.
        stay = jnp.where(jnp.arange(size) == 0, 0, -jnp.inf)
        steps = jnp.where(search.running[:, None], jax.nn.log_softmax(logits.astype(jnp.float32)), stay)
        scores, choices = lax.top_k((scores[:, None] + steps).reshape(batch, -1), width)
        parents, tokens = (leaders[:, None] + choices // size).ravel(), (choices % size).ravel()
        running, result, cache = jax.tree.map(lambda x: x[parents], (search.running, search.result, cache))
        search = search._replace(running=running, result=result, cache=cache)
        return _emit(search, tokens, jnp.exp(steps[parents, tokens]), limits, end_id), scores.ravel()

    # Scores only fall, so nothing can overtake a leader that has finished.
    first_scores = jnp.full(batch * width, -jnp.inf).at[leaders].set(0)
    carry = _begin(cache, limits, max_length, start_id), first_scores
    search, _ = lax.while_loop(lambda carry: carry[0].running[leaders].any(), advance, carry)
    return jax.tree.map(lambda x: x[leaders], search.result)


def ctc_best_path(
    logits: Float[Array, "b s v"], frame_mask: Bool[Array, "b s"], max_length: int, blank_id: int, end_id: int
) -> Decoded:
    """Take each frame's likeliest token, merge repeats and drop blanks.

    A token's probability is its highest over the frames that it spans. The end token is appended as the stepwise
    decoders emit it, with the probability of the least certain frame.
    """
    batch, frames, _ = logits.shape
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    best, certainty = probabilities.argmax(-1), probabilities.max(-1)
    written = frame_mask & (best != blank_id)
    starts = written & (best != jnp.pad(best[:, :-1], ((0, 0), (1, 0)), constant_values=blank_id))
    counts = starts.sum(1)
    size = min(max_length, frames + 1)
    rows = jnp.arange(batch)
    slots = rows[:, None], jnp.where(written, starts.cumsum(1) - 1, size)

    def gather(values: Float[Array, "b s"], last: Float[Array, " b"] | int) -> Float[Array, "b size"]:
        merged = jnp.zeros((batch, size), values.dtype).at[slots].max(values, mode="drop")
        return merged.at[rows, counts].set(last, mode="drop")

    least = jnp.where(frame_mask, certainty, 1).min(1)
    return Decoded(gather(best, end_id), gather(certainty, least), jnp.minimum(counts + 1, size), counts >= size)


def _begin(cache: Cache, limits: Int[Array, " rows"], max_length: int, start_id: int) -> _Search:
    rows = len(limits)
    blank = jnp.zeros((rows, max_length), jnp.int32)
    result = Decoded(blank, blank.astype(jnp.float32), jnp.zeros(rows, jnp.int32), jnp.ones(rows, bool))
    return _Search(jnp.int32(0), jnp.full(rows, start_id, jnp.int32), limits > 0, result, cache)


def _emit(
    search: _Search,
    tokens: Int[Array, " rows"],
    probabilities: Float[Array, " rows"],
    limits: Int[Array, " rows"],
    end_id: int,
) -> _Search:
    position, running, result = search.position, search.running, search.result
    ended = running & (tokens == end_id)
    result = Decoded(
        result.tokens.at[:, position].set(jnp.where(running, tokens, 0)),
        result.probabilities.at[:, position].set(jnp.where(running, probabilities, 0)),
        result.lengths + running,
        result.truncated & ~ended,
    )
    has_room = position + 1 < jnp.minimum(limits, result.tokens.shape[1])
    return _Search(position + 1, tokens, running & ~ended & has_room, result, search.cache)
