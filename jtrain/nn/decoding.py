"""Compiled stepwise decoders. Each search is one `while_loop`, which ends as soon as every row has."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

Cache = Any
"""A pytree of arrays with one row for each hypothesis."""

NextScores = Callable[[Int[Array, " rows"], Int[Array, ""], Cache], tuple[Float[Array, "rows v"], Cache]]
"""Takes the previous tokens, their position and the cache; returns the next tokens' scores and the new cache.

Scores are log-probabilities, or a weighted mean of several models'. A token's probability is their softmax.
"""


class Decoded(NamedTuple):
    """Tokens with their probabilities. Both are 0 past a row's length, which counts its end token if it has one."""

    tokens: Int[Array, "b t"]
    probabilities: Float[Array, "b t"]
    lengths: Int[Array, " b"]
    truncated: Bool[Array, " b"]


class Sampled(NamedTuple):
    """As `Decoded`, with the log-probability of each whole sequence."""

    tokens: Int[Array, "b t"]
    log_probability: Float[Array, " b"]
    lengths: Int[Array, " b"]
    truncated: Bool[Array, " b"]


class _Search(NamedTuple):
    position: Int[Array, ""]
    previous: Int[Array, " rows"]
    running: Bool[Array, " rows"]
    result: Decoded
    cache: Cache


def previous_tokens(targets: Int[Array, "b t"], start_id: int) -> Int[Array, "b t"]:
    """Return a decoder's inputs under teacher forcing."""
    return jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=start_id)


def for_each_hypothesis(tree: Any, width: int) -> Any:
    return jax.tree.map(lambda x: jnp.repeat(x, width, axis=0), tree)


def search(
    next_scores: NextScores,
    cache: Cache,
    limits: Int[Array, " b"],
    max_length: int,
    start_id: int,
    end_id: int,
    width: int,
) -> Decoded:
    """At a width of 1 this is `greedy`, which never reorders the cache."""
    arguments = next_scores, cache, limits, max_length, start_id, end_id
    return greedy(*arguments) if width == 1 else beam_search(*arguments, width)


def greedy(
    next_scores: NextScores, cache: Cache, limits: Int[Array, " b"], max_length: int, start_id: int, end_id: int
) -> Decoded:
    """Take the likeliest token at each step. A row stops at `end_id`, or after its limit (at most `max_length`)."""

    def advance(state: _Search) -> _Search:
        scores, cache = next_scores(state.previous, state.position, state.cache)
        probabilities = jax.nn.softmax(scores)
        return _emit(state._replace(cache=cache), probabilities.argmax(-1), probabilities.max(-1), limits, end_id)

    return lax.while_loop(
        lambda state: state.running.any(), advance, _begin(cache, limits, max_length, start_id)
    ).result


def beam_search(
    next_scores: NextScores,
    cache: Cache,
    limits: Int[Array, " b"],
    max_length: int,
    start_id: int,
    end_id: int,
    width: int,
    keep_all: bool = False,
) -> Decoded:
    """Find each row's best sequence, by summed score, among `width` hypotheses.

    `next_scores` and `cache` work on `b * width` rows, with each example's hypotheses side by side. With `keep_all`,
    so does the result: all of them are finished, and the best comes first.
    """
    batch = limits.shape[0]
    limits = jnp.repeat(limits, width)
    leaders = jnp.arange(batch) * width

    def advance(carry: tuple[_Search, Float[Array, " rows"]]) -> tuple[_Search, Float[Array, " rows"]]:
        state, scores = carry
        steps, cache = next_scores(state.previous, state.position, state.cache)
        size = steps.shape[-1]
        # A finished hypothesis has one continuation, at no cost, so it competes with its score unchanged.
        stay = jnp.where(jnp.arange(size) == 0, 0, -jnp.inf)
        steps = jnp.where(state.running[:, None], steps, stay)
        scores, choices = lax.top_k((scores[:, None] + steps).reshape(batch, -1), width)
        parents, tokens = (leaders[:, None] + choices // size).ravel(), (choices % size).ravel()
        running, result, cache = jax.tree.map(lambda x: x[parents], (state.running, state.result, cache))
        state = state._replace(running=running, result=result, cache=cache)
        return _emit(state, tokens, jax.nn.softmax(steps)[parents, tokens], limits, end_id), scores.ravel()

    # Scores only fall, so nothing can overtake a leader that has finished.
    first_scores = jnp.full(batch * width, -jnp.inf).at[leaders].set(0)
    carry = _begin(cache, limits, max_length, start_id), first_scores
    kept = slice(None) if keep_all else leaders
    state, _ = lax.while_loop(lambda carry: carry[0].running[kept].any(), advance, carry)
    return jax.tree.map(lambda x: x[kept], state.result)


def sample(
    next_scores: NextScores, cache: Cache, key: PRNGKeyArray, rows: int, length: int, start_id: int, end_id: int
) -> Sampled:
    """Draw a sequence for each row. This one is a scan of all `length` steps, so that it has a gradient."""

    def advance(carry: tuple[Array, Array, Cache], position: Int[Array, ""]) -> tuple[tuple, tuple[Array, ...]]:
        previous, running, cache = carry
        scores, cache = next_scores(previous, position, cache)
        tokens = jax.random.categorical(jax.random.fold_in(key, position), lax.stop_gradient(scores))
        chosen = jnp.take_along_axis(jax.nn.log_softmax(scores), tokens[:, None], 1)[:, 0]
        emitted = jnp.where(running, tokens, 0), jnp.where(running, chosen, 0), running
        return (tokens, running & (tokens != end_id), cache), emitted

    start = jnp.full(rows, start_id, jnp.int32), jnp.ones(rows, bool), cache
    (_, truncated, _), (tokens, chosen, running) = lax.scan(advance, start, jnp.arange(length))
    return Sampled(tokens.T, chosen.sum(0), running.sum(0), truncated)


def _begin(cache: Cache, limits: Int[Array, " rows"], max_length: int, start_id: int) -> _Search:
    rows = limits.shape[0]
    blank = jnp.zeros((rows, max_length), jnp.int32)
    result = Decoded(blank, blank.astype(jnp.float32), jnp.zeros(rows, jnp.int32), jnp.ones(rows, bool))
    return _Search(jnp.int32(0), jnp.full(rows, start_id, jnp.int32), limits > 0, result, cache)


def _emit(
    state: _Search,
    tokens: Int[Array, " rows"],
    probabilities: Float[Array, " rows"],
    limits: Int[Array, " rows"],
    end_id: int,
) -> _Search:
    position, running, result = state.position, state.running, state.result
    ended = running & (tokens == end_id)
    result = Decoded(
        result.tokens.at[:, position].set(jnp.where(running, tokens, 0)),
        result.probabilities.at[:, position].set(jnp.where(running, probabilities, 0)),
        result.lengths + running,
        result.truncated & ~ended,
    )
    has_room = position + 1 < jnp.minimum(limits, result.tokens.shape[1])
    return _Search(position + 1, tokens, running & ~ended & has_room, result, state.cache)
