"""Random programs in which every operation changes the shape."""

import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jtrain.data import cache
from jtrain.recipes.csg import language, renderer
from jtrain.recipes.csg.language import DIFFERENCE, PRIMITIVES, STOP, UNION

logger = logging.getLogger(__name__)

Programs = Int[np.ndarray, "n t"]

LENGTHS = (3, 5, 7)

# A change among the voxels of this grid is one in any finer grid too, and costs an eighth as much to find.
_GRID = 32
_LEAST_CHANGE = 0.1
_FEWEST_VOXELS = 27  # As the smallest primitive has there.
_TRIED_AT_A_TIME = 2048
_ONE_HELD_OUT_IN = 10
_VERSION = 1


def sample_programs(split: str, count: int) -> Programs:
    """Return programs of each length in turn, filled up with STOP. No set of primitives is in both splits."""
    key = f"csg programs {_VERSION} {split} {count}"
    if stored := cache.read_scan(key):
        return stored["programs"]
    logger.info("Drawing %s programs for %s. They are cached.", f"{count:,}", split)
    rng, each = np.random.default_rng(int(split == "valid")), -(-count // len(LENGTHS))
    pools = {1: np.arange(PRIMITIVES, dtype=np.int32)[:, None]}
    for length in LENGTHS:
        operators = range(PRIMITIVES, PRIMITIVES + DIFFERENCE - UNION + 1)
        parts = [_join(pools, length, operator, -(-each // len(operators)), split, rng) for operator in operators]
        pools[length] = rng.permutation(np.concatenate(parts))
    programs = np.stack([_fill(pools[length][:each], LENGTHS[-1]) for length in LENGTHS], 1)
    programs = programs.reshape(-1, LENGTHS[-1])[:count]
    cache.write_scan(key, {"programs": programs})
    return programs


def _join(
    pools: dict[int, Programs], length: int, operator: int, count: int, split: str, rng: np.random.Generator
) -> Programs:
    """The operator is settled first. Most pairs do not meet, so drawing it with them would give little but unions."""
    found: list[Programs] = []
    while sum(map(len, found)) < count:
        trials = [_pairs(pools, left, length - 1 - left, split, operator, rng) for left in range(1, length - 1, 2)]
        sides = [np.concatenate([_fill(pair[side], LENGTHS[-2]) for pair in trials]) for side in range(2)]
        sides = [np.resize(side, (_TRIED_AT_A_TIME, LENGTHS[-2])) for side in sides]
        programs = np.concatenate([np.pad(np.hstack(x), ((0, 0), (0, 1)), constant_values=operator) for x in trials])
        found.append(programs[np.asarray(_changes_both(*sides, operator))[: len(programs)]])
    return rng.permutation(np.concatenate(found))[:count]


def _pairs(
    pools: dict[int, Programs], left: int, right: int, split: str, operator: int, rng: np.random.Generator
) -> Sequence[Programs]:
    """Draw operands of these lengths, and leave out those that belong to the other split or are plainly apart."""
    wanted = _TRIED_AT_A_TIME // ((left + right) // 2)
    first, second = (
        pools[n][rng.integers(len(pools[n]), size=(40 if split == "valid" else 4) * wanted)] for n in (left, right)
    )
    tokens = np.hstack([first, second])
    kept = (np.where(tokens < PRIMITIVES, tokens, 0).sum(1) % _ONE_HELD_OUT_IN == 0) == (split == "valid")
    if operator != PRIMITIVES:
        (low, high), (other_low, other_high) = _bounds(first), _bounds(second)
        kept &= ((low <= other_high) & (other_low <= high)).all(1)
    return first[kept][:wanted], second[kept][:wanted]


def _bounds(programs: Programs) -> tuple[Int[np.ndarray, "n 3"], Int[np.ndarray, "n 3"]]:
    instructions = language.instructions()[programs]
    centres, reach, is_primitive = (
        instructions[..., 1:4],
        language.reach(instructions),
        programs[..., None] < PRIMITIVES,
    )
    return np.where(is_primitive, centres - reach, language.SIDE).min(1), (centres + reach).max(1)


@jax.jit
def _changes_both(first: Int[Array, "n t"], second: Int[Array, "n t"], operator: int) -> Bool[Array, " n"]:
    operands = [renderer.render(renderer.look_up(tokens), _GRID) for tokens in (first, second)]
    result = renderer.combine(jnp.full(len(first), operator - PRIMITIVES + UNION), *operands)
    likeness = jnp.maximum(*(renderer.iou(result, operand) for operand in operands))
    return (likeness <= 1 - _LEAST_CHANGE) & (renderer.count(result) >= _FEWEST_VOXELS)


def _fill(programs: Programs, length: int) -> Programs:
    return np.pad(programs, ((0, 0), (0, length - programs.shape[1])), constant_values=STOP)
