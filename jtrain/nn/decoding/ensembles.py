"""Averaging several models' probabilities, at once or at each step of a search. One model's are left as they are."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jtrain.nn.decoding.autoregressive import Cache, NextScores, Tokens


def log_mean(log_probabilities: Sequence[Float[Array, "*shape"]]) -> Float[Array, "*shape"]:
    """Return the logarithm of the mean of several models' probabilities.

    >>> print(np.exp(jtrain.nn.log_mean([np.log([0.2, 0.8]), np.log([0.4, 0.6])])).round(2))
    [0.3 0.7]
    """
    if len(log_probabilities) == 1:
        return log_probabilities[0]
    return jax.nn.logsumexp(jnp.stack(log_probabilities), 0) - math.log(len(log_probabilities))


def mean_logits(logits: Sequence[Float[Array, "*b v"]]) -> Float[Array, "*b v"]:
    """Return logits whose softmax is the mean of several models' softmaxes.

    >>> print(jax.nn.softmax(jtrain.nn.mean_logits([np.float32([9, 9]), np.float32([0, 99])])).round(2))
    [0.25 0.75]
    """
    return logits[0] if len(logits) == 1 else log_mean([jax.nn.log_softmax(x) for x in logits])


def mean_decoder(decoders: Sequence[tuple[NextScores, Cache]]) -> tuple[NextScores, Cache]:
    """Join several models' `next_scores` and caches into one of each, which averages them at every token.

    >>> def decoder(*probabilities):
    ...     return lambda tokens, position, cache: (jnp.log(jnp.array([probabilities])), cache), None
    >>> next_scores, cache = jtrain.nn.mean_decoder([decoder(0.6, 0.4), decoder(0.1, 0.9)])
    >>> print(jtrain.nn.greedy(next_scores, cache, np.array([1]), max_length=1, start_id=0, end_id=1).tokens)
    [[1]]
    """
    steps, first_caches = zip(*decoders, strict=True)

    def next_scores(tokens: Tokens, position: Int[Array, ""], caches: Cache) -> tuple[Float[Array, "rows v"], Cache]:
        results = [step(tokens, position, cache) for step, cache in zip(steps, caches, strict=True)]
        scores, new_caches = zip(*results, strict=True)
        return log_mean(scores), new_caches

    return next_scores, first_caches
