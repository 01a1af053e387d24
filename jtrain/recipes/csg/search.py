"""From a shape to a program: a beam of valid programs, the one that fits best, and a local search from there."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jtrain.core.recipe import Variables
from jtrain.nn import decoding
from jtrain.recipes.csg import language, renderer
from jtrain.recipes.csg.csgnet import CsgNet
from jtrain.recipes.csg.language import CYLINDER, PRIMITIVES, SIDE, START, STOP, TOKENS, UNION
from jtrain.recipes.csg.matcher import Matcher

Solids = UInt32[Array, "b x y words"]

# Changes to x, y, z, the size and the height. The pairs move one end of a cylinder and leave the other.
_UNITS = np.concatenate([np.eye(5, dtype=int), [[0, 0, 1, 0, 2], [0, 0, -1, 0, 2]]])
_FREE_MOVES = np.concatenate([step * _UNITS for step in (4, -4, 2, -2, 1, -1)])
_VOCABULARY_MOVES = np.concatenate(
    [sign * x for sign in (1, -1) for x in (_UNITS[:3] * 8, _UNITS[3:5] * 4, _UNITS[5:] * 8)]
)


class Found(NamedTuple):
    tokens: Int[Array, "b t"]
    """Filled up with STOP."""
    log_probability: Float[Array, " b"]
    truncated: Bool[Array, " b"]


def beams(
    model: CsgNet | Matcher,
    variables: Variables,
    solids: Solids,
    mask: Bool[Array, " b"],
    width: int,
    length: int,
    grammar: bool,
) -> Found:
    """Return `width` programs for each shape, side by side and the likeliest first. `length` counts the STOP."""
    seen = model.apply(variables, solids, mask, method="encode")
    seen = jax.tree.map(lambda x: jnp.repeat(x, width, 0), seen)

    def next_scores(previous: Int[Array, " rows"], position: Int[Array, ""], cache: Any) -> tuple[Array, Any]:
        depth = cache[0] + (previous < PRIMITIVES) - ((previous >= PRIMITIVES) & (previous < STOP))
        scores, state = model.apply(variables, seen, previous, cache[1], method="step")
        if grammar:
            scores = jax.nn.log_softmax(jnp.where(_allowed(depth, length - 1 - position), scores, -jnp.inf))
        return scores, (depth, state)

    cache = jnp.zeros(len(solids) * width, jnp.int32), model.apply(variables, seen, method="begin")
    limits = jnp.where(mask, length, 0)
    if width == 1:
        decoded = decoding.greedy(next_scores, cache, limits, length, START, STOP)
    else:
        decoded = decoding.beam_search(next_scores, cache, limits, length, START, STOP, width, keep_all=True)
    is_written = jnp.arange(length) < decoded.lengths[:, None]
    log_probability = jnp.log(jnp.where(is_written, decoded.probabilities, 1)).sum(1)
    return Found(jnp.where(is_written, decoded.tokens, STOP), log_probability, decoded.truncated)


def best_fit(found: Found, solids: Solids) -> Found:
    """Keep each shape's program with the highest IoU, and of equals the likeliest."""
    found = jax.tree.map(lambda x: x.reshape(len(solids), -1, *x.shape[1:]), found)
    scores = lax.map(lambda tokens: fit(renderer.look_up(tokens), solids), found.tokens.swapaxes(0, 1))
    return jax.tree.map(lambda x: x[jnp.arange(len(solids)), scores.argmax(0)], found)


def fit(programs: Int[Array, "b t 6"], solids: Solids) -> Float[Array, " b"]:
    """Return the IoU of each program with its shape. An invalid program scores 0."""
    return renderer.iou(renderer.render(programs, solids.shape[1]), solids) * renderer.is_valid(programs[..., 0])


def refine(programs: Int[Array, "b t 6"], solids: Solids, passes: int, on_vocabulary: bool) -> Int[Array, "b t 6"]:
    """Try moving or resizing each primitive in turn, and keep every change that raises the IoU.

    Primitives stay inside the volume, and with `on_vocabulary` among those that have a token.
    """
    if not passes:
        return programs
    rows, slots = jnp.arange(len(programs)), (programs.shape[1] + 1) // 2
    steps = renderer.nth_true(programs[..., 0] < UNION, slots)
    moves = _VOCABULARY_MOVES if on_vocabulary else _FREE_MOVES
    trials = jnp.tile(np.array([[slot, *move] for move, slot in itertools.product(moves, range(slots))]), (passes, 1))

    def attempt(best: tuple[Array, Array], trial: Int[Array, " 6"]) -> tuple[tuple[Array, Array], None]:
        step, old = steps[:, trial[0]], best[0][rows, steps[:, trial[0]]]
        new = old + trial.at[0].set(0)
        centre, reach = new[:, 1:4], language.reach(new)
        is_sound = (old[:, 0] < UNION) & ((old[:, 0] == CYLINDER) | (trial[5] == 0))
        is_sound &= ((reach >= 0) & (centre >= reach) & (centre + reach < SIDE)).all(1)
        if on_vocabulary:
            is_sound &= (renderer.look_up(nearest_tokens(new)) == new).all(1)
        changed = best[0].at[rows, step].set(new)
        score = fit(changed, solids)
        is_better = is_sound & (score > best[1])
        return (jnp.where(is_better[:, None, None], changed, best[0]), jnp.where(is_better, score, best[1])), None

    return lax.scan(attempt, (programs, fit(programs, solids)), trials)[0][0]


def nearest_tokens(instructions: Int[Array, "*n 6"]) -> Int[Array, "*n"]:
    """Return the tokens of instructions. One that is not in the vocabulary gets some other instruction's."""
    keys, order = _sorted_keys()
    return jnp.asarray(order)[jnp.minimum(jnp.searchsorted(keys, _key(instructions)), len(keys) - 1)]


def _allowed(depth: Int[Array, " rows"], room: Int[Array, ""]) -> Bool[Array, "rows tokens"]:
    """A primitive needs room for itself, and for an operator for each solid that is on the stack already."""
    tokens, depth = jnp.arange(TOKENS), depth[:, None]
    return jnp.where(tokens < PRIMITIVES, depth < room, jnp.where(tokens == STOP, depth == 1, depth > 1))


def _key(instructions: Int[language.Numbers, "*n 6"]) -> Int[language.Numbers, "*n"]:
    return instructions[..., 0] + (instructions[..., 1:] // 4 * 16 ** np.arange(1, 6)).sum(-1)


@functools.cache
def _sorted_keys() -> tuple[Int[np.ndarray, " tokens"], Int[np.ndarray, " tokens"]]:
    keys = _key(language.instructions()[:TOKENS])
    return np.sort(keys), np.argsort(keys).astype(np.int32)
