"""The search for a shape's program, in three stages.

`decode` runs a beam search that the grammar constrains. `rerank_by_iou` renders the beam and keeps the best fit.
`refine` is a local search that moves and resizes that program's primitives, and uses no network.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jtrain.nn.decoding.autoregressive import Cache, NextScores, beam_search, greedy, tile_beams
from jtrain.nn.decoding.ensembles import mean_decoder
from jtrain.recipes.csg import language
from jtrain.recipes.csg.config import DecodeConfig
from jtrain.recipes.csg.language import CYLINDER, PRIMITIVES, SIDE, START, STOP, TOKENS, UNION
from jtrain.recipes.csg.renderer import Mask, Programs, Solids, Tokens, nth_true, program_iou, to_instructions
from jtrain.storage.weights import Variables

# Changes to x, y, z, the size and the height. The last two move one end of a cylinder and leave the other in place.
_UNITS = np.concatenate([np.eye(5, dtype=int), [[0, 0, 1, 0, 2], [0, 0, -1, 0, 2]]])
_FREE_MOVES = np.concatenate([step * _UNITS for step in (4, -4, 2, -2, 1, -1)])
_VOCABULARY_MOVES = np.concatenate([sign * _UNITS * np.c_[[8, 8, 8, 4, 4, 8, 8]] for sign in (1, -1)])


class Hypotheses(NamedTuple):
    """Decoded programs. `tokens` are padded with STOP, and `truncated` marks those that reached no STOP in time."""

    tokens: Tokens
    log_probability: Float[Array, " b"]
    truncated: Bool[Array, " b"]


def decode(
    models: Sequence[tuple[nn.Module, Variables]], solids: Solids, mask: Mask, config: DecodeConfig
) -> Hypotheses:
    """Return `config.beam` programs for each shape, in adjacent rows and with the most likely first.

    Several models' probabilities are averaged at each token.
    """
    width, length = config.beam, config.max_length

    def decoder(model: nn.Module, variables: Variables) -> tuple[NextScores, Cache]:
        encoded = tile_beams(model.apply(variables, solids, mask, method="encode"), width)

        def step(previous: Int[Array, " rows"], position: Int[Array, ""], state: Cache) -> Any:
            return model.apply(variables, encoded, previous, state, method="step")

        return step, model.apply(variables, encoded, method="initial_state")

    unconstrained, first_states = mean_decoder([decoder(*model) for model in models])

    def next_scores(previous: Int[Array, " rows"], position: Int[Array, ""], cache: Cache) -> tuple[Array, Cache]:
        depth = cache[0] + (previous < PRIMITIVES) - ((previous >= PRIMITIVES) & (previous < STOP))
        scores, states = unconstrained(previous, position, cache[1])
        if config.grammar:
            scores = jax.nn.log_softmax(jnp.where(_grammar_mask(depth, length - 1 - position), scores, -jnp.inf))
        return scores, (depth, states)

    cache = jnp.zeros(len(solids) * width, jnp.int32), first_states
    arguments = next_scores, cache, jnp.where(mask, length, 0), length, START, STOP
    decoded = greedy(*arguments) if width == 1 else beam_search(*arguments, width, keep_all=True)
    is_token = jnp.arange(length) < decoded.lengths[:, None]
    log_probability = jnp.log(jnp.where(is_token, decoded.probabilities, 1)).sum(1)
    return Hypotheses(jnp.where(is_token, decoded.tokens, STOP), log_probability, decoded.truncated)


def rerank_by_iou(beams: Hypotheses, solids: Solids) -> Hypotheses:
    """Keep the program with the highest IoU for each shape. A tie goes to the most likely."""
    beams = jax.tree.map(lambda x: x.reshape(len(solids), -1, *x.shape[1:]), beams)
    scores = lax.map(lambda tokens: program_iou(to_instructions(tokens), solids), beams.tokens.swapaxes(0, 1))
    return jax.tree.map(lambda x: x[jnp.arange(len(solids)), scores.argmax(0)], beams)


def refine(programs: Programs, solids: Solids, passes: int, on_vocabulary: bool) -> Programs:
    """Try each move on each primitive in turn, `passes` times, and keep every change that raises the IoU.

    Primitives stay inside the volume. With `on_vocabulary`, they also stay among those that have a token.
    """
    if not passes:
        return programs
    rows, slots = jnp.arange(len(programs)), (programs.shape[1] + 1) // 2
    steps = nth_true(programs[..., 0] < UNION, slots)
    moves = _VOCABULARY_MOVES if on_vocabulary else _FREE_MOVES
    trials = jnp.tile(np.array([[slot, *move] for move in moves for slot in range(slots)]), (passes, 1))

    def attempt(carry: tuple[Array, Array], trial: Int[Array, " 6"]) -> tuple[tuple[Array, Array], None]:
        (best, best_iou), step = carry, steps[:, trial[0]]
        new = best[rows, step] + trial.at[0].set(0)
        kind, centre, extent = new[:, 0], new[:, 1:4], language.half_extents(new)
        is_allowed = (kind < UNION) & ((kind == CYLINDER) | (trial[5] == 0))
        is_allowed &= ((extent >= 0) & (centre >= extent) & (centre + extent < SIDE)).all(1)
        if on_vocabulary:
            is_allowed &= (to_instructions(to_tokens(new)) == new).all(1)
        changed = best.at[rows, step].set(new)
        iou = program_iou(changed, solids)
        is_better = is_allowed & (iou > best_iou)
        return (jnp.where(is_better[:, None, None], changed, best), jnp.where(is_better, iou, best_iou)), None

    return lax.scan(attempt, (programs, program_iou(programs, solids)), trials)[0][0]


def to_tokens(instructions: Int[Array, "*n 6"]) -> Int[Array, "*n"]:
    """Convert instructions to tokens on the device. One that is not in the vocabulary gets an arbitrary token."""
    keys = _sort_key(language.instructions()[:TOKENS])
    positions = jnp.searchsorted(np.sort(keys), _sort_key(instructions))
    return jnp.asarray(np.argsort(keys), jnp.int32)[jnp.minimum(positions, TOKENS - 1)]


def _sort_key(instructions: Int[language.Numbers, "*n 6"]) -> Int[language.Numbers, "*n"]:
    """Pack an instruction into one integer, which is unique within the vocabulary."""
    return instructions[..., 0] + (instructions[..., 1:] // 4 * 16 ** np.arange(1, 6)).sum(-1)


def _grammar_mask(depth: Int[Array, " rows"], remaining: Int[Array, ""]) -> Bool[Array, "rows tokens"]:
    """Mark the tokens that may come next, given the stack's depth and the positions that remain before the last STOP.

    A primitive needs a position for itself, and one for an operator for each solid that is already on the stack.
    """
    tokens, depth = jnp.arange(TOKENS), depth[:, None]
    return jnp.where(tokens < PRIMITIVES, depth < remaining, jnp.where(tokens == STOP, depth == 1, depth > 1))
