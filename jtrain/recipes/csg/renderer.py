"""The stack machine, on solids that hold a bit for each voxel.

A solid is indexed by x, y and a word of 32 steps along z, lowest bit first. Every primitive meets each line along z in
one interval, so a word is a mask between two ends, and an operation or an overlap takes 32 voxels at a time.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jtrain.recipes.csg import language
from jtrain.recipes.csg.language import CUBE, DIFFERENCE, END, INTERSECTION, SIDE, SPHERE, UNION

_WORD = 32


def look_up(tokens: Int[Array, "*shape"]) -> Int[Array, "*shape 6"]:
    return jnp.asarray(language.instructions())[tokens]


def render(programs: Int[Array, "b t 6"], grid: int) -> UInt32[Array, "b grid grid words"]:
    """Run each program up to its first END. An invalid one gives an empty solid."""
    kinds, length = programs[..., 0], programs.shape[1]
    pushes, joins, depths = _trace(kinds)
    slots, rows = (length + 1) // 2, jnp.arange(len(programs))
    primitives = jnp.take_along_axis(programs, nth_true(pushes, slots)[..., None], 1)
    # The machine first runs on numbers alone. They say which of the primitives or earlier results each operation takes.
    registers = jnp.where(pushes, pushes.cumsum(1) - 1, slots + joins.cumsum(1) - 1)
    steps = jnp.arange(length)
    left = jnp.where((steps < steps[:, None]) & (depths[:, None] == depths[..., None]), steps, 0).max(-1)
    solids, operations = render_primitives(primitives, grid).swapaxes(0, 1), nth_true(joins, slots - 1)
    results = list(solids)
    top = results[0]

    def read(step: Int[Array, " b"]) -> UInt32[Array, "b grid grid words"]:
        register = registers[rows, step][:, None, None, None]
        return jnp.select([register == number for number in range(len(results))], results, jnp.uint32(0))

    for number, step in enumerate(operations.T):
        results.append(combine(kinds[rows, step], read(left[rows, step]), read(step - 1)))
        top = jnp.where((joins.sum(1) > number)[:, None, None, None], results[-1], top)
    return jnp.where(is_valid(kinds)[:, None, None, None], top, 0)


def is_valid(kinds: Int[Array, "b t"]) -> Bool[Array, " b"]:
    """No operation lacks an operand, and exactly one solid is left."""
    depths = _trace(kinds)[2]
    return (depths >= 1).all(1) & (depths[:, -1] == 1)


def combine(kinds: Int[Array, " b"], first: UInt32[Array, "b x y w"], second: UInt32[Array, "b x y w"]) -> Array:
    kinds = kinds[:, None, None, None]
    masked = first & jnp.where(kinds == DIFFERENCE, ~second, second)
    return jnp.where((kinds == INTERSECTION) | (kinds == DIFFERENCE), masked, first | second)


def render_primitives(primitives: Int[Array, "*n 6"], grid: int) -> UInt32[Array, "*n grid grid words"]:
    """A grid smaller than the volume takes every second or fourth voxel of it. What overhangs is cut off."""
    kind, x, y, z, size, height = (primitives[..., part, None, None] for part in range(6))
    shift = (SIDE // grid).bit_length() - 1
    places = jnp.arange(grid) << shift
    across, along = abs(places[:, None] - x), abs(places - y)
    room = (size - 1) ** 2 - across**2 - along**2
    # The half keeps a square root that is a little low, as a GPU's may be, from falling to the number below.
    half = jnp.sqrt(jnp.maximum(room, 0) + 0.5).astype(jnp.int32)
    half = jnp.where(kind == SPHERE, half, (jnp.where(kind == CUBE, size, height) - 1) >> 1)
    is_hit = jnp.where(kind == CUBE, jnp.maximum(across, along) <= half, room >= 0) & (kind < UNION)
    first, beyond = -((half - z) >> shift), jnp.where(is_hit, jnp.minimum(((z + half) >> shift) + 1, grid), 0)
    words = [_low_bits(beyond - start) & ~_low_bits(first - start) for start in range(0, grid, _WORD)]
    return jnp.stack(words, -1)


def count(solids: UInt32[Array, "*n x y words"]) -> Int[Array, "*n"]:
    return lax.population_count(solids).astype(jnp.int32).reshape(*solids.shape[:-3], -1).sum(-1)


def iou(first: UInt32[Array, "*n x y words"], second: UInt32[Array, "*n x y words"]) -> Float[Array, "*n"]:
    """Two empty solids are the same."""
    union = count(first | second)
    return jnp.where(union > 0, count(first & second) / jnp.maximum(union, 1), 1)


def occupancy(solids: UInt32[Array, "*n x y words"], cells: int) -> Float[Array, "*n cells cells cells"]:
    """Return the share of each cell that is filled. With a cell for each voxel, these are the voxels."""
    *rows, grid, _, words = solids.shape
    block = grid // cells
    starts = jnp.arange(0, min(grid, _WORD), block, dtype=jnp.uint32)
    filled = lax.population_count((solids[..., None] >> starts) & jnp.uint32(2**block - 1)).astype(jnp.float32)
    return filled.reshape(*rows, cells, block, cells, block, words * len(starts)).sum((-4, -2)) / block**3


def pack(voxels: Bool[np.ndarray, "*n x y z"]) -> UInt32[np.ndarray, "*n x y words"]:
    padding = [(0, 0)] * (voxels.ndim - 1) + [(0, -voxels.shape[-1] % _WORD)]
    return np.ascontiguousarray(np.packbits(np.pad(voxels, padding), -1, "little")).view("<u4")


def unpack(solids: UInt32[np.ndarray, "*n x y words"]) -> Bool[np.ndarray, "*n x y z"]:
    return np.unpackbits(np.ascontiguousarray(solids, "<u4").view(np.uint8), -1, solids.shape[-2], "little").view(bool)


def nth_true(flags: Bool[Array, "b t"], most: int) -> Int[Array, "b most"]:
    """Return where the first, second and further true flags are. Those that a row lacks point at its last place."""
    return jnp.minimum((flags.cumsum(1)[:, None] <= jnp.arange(most)[:, None]).sum(-1), flags.shape[1] - 1)


def _trace(kinds: Int[Array, "b t"]) -> tuple[Bool[Array, "b t"], Bool[Array, "b t"], Int[Array, "b t"]]:
    """Return which steps push, which join, and the stack's depth after each."""
    is_live = (kinds == END).cumsum(1) == 0
    pushes, joins = is_live & (kinds < UNION), is_live & (kinds >= UNION)
    return pushes, joins, pushes.cumsum(1) - joins.cumsum(1)


def _low_bits(number: Int[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """XLA defines a shift by the whole width or more as 0."""
    return ~lax.shift_left(jnp.uint32(2**_WORD - 1), jnp.maximum(number, 0).astype(jnp.uint32))
