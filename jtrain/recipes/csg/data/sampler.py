"""Random programs, the demo data of supervised training. Every operation in them changes the shape.

A program is two shorter ones and an operator. A candidate is rejected if its rendering is too like an operand's.
"""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jtrain.data import cache
from jtrain.recipes.csg import language, renderer
from jtrain.recipes.csg.config import LENGTHS
from jtrain.recipes.csg.language import PRIMITIVES, STOP, UNION

logger = logging.getLogger(__name__)

Programs = Int[np.ndarray, "n t"]

SPLITS = "train", "valid", "test"
"""In the order of their seeds."""

# Shapes that differ on this grid differ on the full one too, and rendering them costs an eighth as much.
_GRID = 32
_MIN_CHANGE = 0.1
_MIN_VOXELS = 27  # The smallest primitive has this many on that grid.
_BATCH_SIZE = 2048
_OPERATORS = range(PRIMITIVES, STOP)
_ONE_HELD_OUT_IN = 10


def sample_programs(split: str, count: int) -> Programs:
    """Return programs that cycle through `LENGTHS`, padded with STOP. Training has no held-out set of primitives."""
    return cache.cached(f"csg programs {split} {count}", lambda: {"programs": _sample(split, count)})["programs"]


def _sample(split: str, count: int) -> Programs:
    logger.info("Sampling %s programs for %s. They are cached.", f"{count:,}", split)
    is_held_out, each = split != "train", -(-count // len(LENGTHS))
    rng, by_length = np.random.default_rng(SPLITS.index(split)), {1: np.arange(PRIMITIVES, dtype=np.int32)[:, None]}

    def sample_operands(lengths: tuple[int, int], operator: int) -> tuple[Programs, Programs]:
        """The sum of a pair's primitive tokens decides its split. Except in a union, the two must be able to touch."""
        wanted = _BATCH_SIZE // (sum(lengths) // 2)
        first, second = (rng.choice(by_length[n], (40 if is_held_out else 4) * wanted) for n in lengths)
        tokens = np.hstack([first, second])
        kept = (tokens.sum(1, where=tokens < PRIMITIVES) % _ONE_HELD_OUT_IN == 0) == is_held_out
        if operator != PRIMITIVES:
            (low, high), (other_low, other_high) = _bounding_boxes(first), _bounding_boxes(second)
            kept &= ((low <= other_high) & (other_low <= high)).all(1)
        return first[kept][:wanted], second[kept][:wanted]

    def sample_ending_in(operator: int, length: int, wanted: int) -> Programs:
        """Each operator gets a quota. Most pairs do not touch, so a random operator would leave nearly only unions."""
        found: list[Programs] = []
        while sum(map(len, found)) < wanted:
            pairs = [sample_operands((left, length - 1 - left), operator) for left in range(1, length - 1, 2)]
            sides = [np.concatenate([_pad(x, LENGTHS[-2]) for x in side]) for side in zip(*pairs, strict=True)]
            is_kept = _changes_both(*(np.resize(side, (_BATCH_SIZE, LENGTHS[-2])) for side in sides), operator)
            programs = np.insert(np.concatenate([*map(np.hstack, pairs)]), length - 1, operator, axis=1)
            found.append(programs[np.asarray(is_kept)[: len(programs)]])
        return rng.permutation(np.concatenate(found))[:wanted]

    for length in LENGTHS:
        parts = [sample_ending_in(operator, length, -(-each // len(_OPERATORS))) for operator in _OPERATORS]
        by_length[length] = rng.permutation(np.concatenate(parts))
    programs = np.stack([_pad(by_length[length][:each], LENGTHS[-1]) for length in LENGTHS], 1)
    return programs.reshape(-1, LENGTHS[-1])[:count]


def _bounding_boxes(programs: Programs) -> tuple[Int[np.ndarray, "n 3"], Int[np.ndarray, "n 3"]]:
    instructions = language.instructions()[programs]
    centres, extents = instructions[..., 1:4], language.half_extents(instructions)
    lows = np.where(programs[..., None] < PRIMITIVES, centres - extents, language.SIDE)
    return lows.min(1), (centres + extents).max(1)


@jax.jit
def _changes_both(first: Int[Array, "n t"], second: Int[Array, "n t"], operator: int) -> Bool[Array, " n"]:
    operands = [renderer.render(renderer.to_instructions(tokens), _GRID) for tokens in (first, second)]
    result = renderer.combine(jnp.full(len(first), operator - PRIMITIVES + UNION), *operands)
    similarity = jnp.maximum(*(renderer.iou(result, operand) for operand in operands))
    return (similarity <= 1 - _MIN_CHANGE) & (renderer.count_voxels(result) >= _MIN_VOXELS)


def _pad(programs: Programs, length: int) -> Programs:
    return np.pad(programs, ((0, 0), (0, length - programs.shape[1])), constant_values=STOP)
