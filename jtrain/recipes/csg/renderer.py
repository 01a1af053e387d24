"""Rendering of programs to voxels on the device, and the IoU of the results.

A solid is a voxel grid packed to one bit per voxel. It is indexed by x, y and a 32-bit word along z, lowest bit first.
A primitive meets each line along z in one interval, so each of its words is a simple bit mask. Boolean operations and
voxel counts then handle 32 voxels at a time.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jtrain.recipes.csg import language
from jtrain.recipes.csg.language import CUBE, DIFFERENCE, END, INTERSECTION, SIDE, SPHERE, UNION

Solid = UInt32[np.ndarray, "*n x y words"]
"""A solid on the host, or a stack of them."""

Solids = UInt32[Array, "*n x y words"]
"""Any number of solids, on the device."""

Programs = Int[Array, "b t 6"]
"""A batch of programs as instructions, padded with END."""

Tokens = Int[Array, "b t"]
"""A batch of programs as tokens, padded with STOP."""

Mask = Bool[Array, " b"]
"""False for the rows that only pad a batch."""

_WORD = 32


def to_instructions(tokens: Int[Array, "*shape"]) -> Int[Array, "*shape 6"]:
    """Look up each token's instruction."""
    return jnp.asarray(language.instructions())[tokens]


def render(programs: Programs, grid: int) -> Solids:
    """Run each program up to its first END, on a grid of `grid`³ voxels. An invalid program gives an empty solid."""
    kinds, length = programs[..., 0], programs.shape[1]
    pushes, combines, depths = _simulate_stack(kinds)
    slots, rows = (length + 1) // 2, jnp.arange(len(programs))
    primitives = jnp.take_along_axis(programs, nth_true(pushes, slots)[..., None], 1)
    # Each primitive and each operation's result gets a register, so that no stack of solids has to be kept. An
    # operation's right operand comes from the step before it, and its left from the last step of the same depth.
    registers = jnp.where(pushes, pushes.cumsum(1) - 1, slots + combines.cumsum(1) - 1)
    steps = jnp.arange(length)
    left = jnp.where((steps < steps[:, None]) & (depths[:, None] == depths[..., None]), steps, 0).max(-1)
    results = list(render_primitives(primitives, grid).swapaxes(0, 1))
    top = results[0]

    def result_of(step: Int[Array, " b"]) -> Solids:
        register = registers[rows, step][:, None, None, None]
        return jnp.select([register == number for number in range(len(results))], results, jnp.uint32(0))

    for number, step in enumerate(nth_true(combines, slots - 1).T):
        results.append(combine(kinds[rows, step], result_of(left[rows, step]), result_of(step - 1)))
        top = jnp.where((combines.sum(1) > number)[:, None, None, None], results[-1], top)
    return jnp.where(is_valid(kinds)[:, None, None, None], top, 0)


_compiled_render = jax.jit(render, static_argnums=1)


def render_one(program: language.Program, grid: int) -> Solid:
    """Render one program from the host. It is padded to a multiple of 8 steps, so that few lengths are compiled."""
    padding = language.instructions()[np.full(-len(program) % 8, language.STOP)]
    return np.asarray(_compiled_render(np.concatenate([program, padding])[None], grid))[0]


def is_valid(kinds: Int[Array, "b t"]) -> Bool[Array, " b"]:
    """A program is valid if every operator has two operands and exactly one solid is left at the end."""
    depths = _simulate_stack(kinds)[2]
    return (depths >= 1).all(1) & (depths[:, -1] == 1)


def combine(kinds: Int[Array, " b"], first: Solids, second: Solids) -> Solids:
    """Apply each row's operator: union, intersection or difference."""
    kinds = kinds[:, None, None, None]
    masked = first & jnp.where(kinds == DIFFERENCE, ~second, second)
    return jnp.where((kinds == INTERSECTION) | (kinds == DIFFERENCE), masked, first | second)


def render_primitives(primitives: Int[Array, "*n 6"], grid: int) -> Solids:
    """Render single primitives, clipped to the volume. A grid of 32 or 16 samples every second or fourth voxel."""
    kind, x, y, z, size, height = (primitives[..., part, None, None] for part in range(6))
    shift = (SIDE // grid).bit_length() - 1
    coordinates = jnp.arange(grid) << shift
    # Squares are compared, since CUDA's assembler may drop an integer's `abs` inside a maximum. An H100 showed that.
    dx_squared, dy_squared = (coordinates[:, None] - x) ** 2, (coordinates - y) ** 2
    dz_squared = (size - 1) ** 2 - dx_squared - dy_squared
    # A GPU's square root may be slightly low. Adding 0.5 keeps that of a perfect square from being rounded down.
    half = jnp.sqrt(jnp.maximum(dz_squared, 0) + 0.5).astype(jnp.int32)
    half = jnp.where(kind == SPHERE, half, (jnp.where(kind == CUBE, size, height) - 1) >> 1)
    is_in_square = (half >= 0) & (dx_squared <= half**2) & (dy_squared <= half**2)
    is_hit = jnp.where(kind == CUBE, is_in_square, dz_squared >= 0) & (kind < UNION)
    low, high = -((half - z) >> shift), jnp.where(is_hit, jnp.minimum(((z + half) >> shift) + 1, grid), 0)
    return jnp.stack([_low_bits(high - start) & ~_low_bits(low - start) for start in range(0, grid, _WORD)], -1)


def count_voxels(solids: Solids) -> Int[Array, "*n"]:
    """Count each solid's filled voxels."""
    return lax.population_count(solids).astype(jnp.int32).reshape(*solids.shape[:-3], -1).sum(-1)


def iou(first: Solids, second: Solids) -> Float[Array, "*n"]:
    """Return the intersection over union. It is 0 for two empty solids, since a shape may vanish on a coarse grid."""
    return count_voxels(first & second) / jnp.maximum(count_voxels(first | second), 1)


def program_iou(programs: Programs, solids: Solids) -> Float[Array, " b"]:
    """Return the IoU of each program's rendering with its target solid. An invalid program scores 0."""
    return iou(render(programs, solids.shape[1]), solids) * is_valid(programs[..., 0])


def occupancy(solids: Solids, cells: int) -> Float[Array, "*n cells cells cells"]:
    """Average-pool solids to `cells`³ values from 0 to 1. If `cells` is the grid's side, this only unpacks them."""
    *rows, grid, _, words = solids.shape
    block = grid // cells
    starts = jnp.arange(0, min(grid, _WORD), block, dtype=jnp.uint32)
    filled = lax.population_count((solids[..., None] >> starts) & jnp.uint32(2**block - 1)).astype(jnp.float32)
    return filled.reshape(*rows, cells, block, cells, block, words * len(starts)).sum((-4, -2)) / block**3


def pack(voxels: Bool[np.ndarray, "*n x y z"]) -> Solid:
    """Pack Boolean voxels into solids, on the host."""
    padding = [(0, 0)] * (voxels.ndim - 1) + [(0, -voxels.shape[-1] % _WORD)]
    return np.ascontiguousarray(np.packbits(np.pad(voxels, padding), -1, "little")).view("<u4")


def unpack(solids: Solid) -> Bool[np.ndarray, "*n x y z"]:
    """Undo `pack`, for a cubic grid."""
    return np.unpackbits(np.ascontiguousarray(solids, "<u4").view(np.uint8), -1, solids.shape[-2], "little").view(bool)


def nth_true(flags: Bool[Array, "b t"], count: int) -> Int[Array, "b count"]:
    """Return the positions of each row's first `count` true flags, padded with the row's last position."""
    return jnp.minimum((flags.cumsum(1)[:, None] <= jnp.arange(count)[:, None]).sum(-1), flags.shape[1] - 1)


def _simulate_stack(kinds: Int[Array, "b t"]) -> tuple[Bool[Array, "b t"], Bool[Array, "b t"], Int[Array, "b t"]]:
    """Return which steps push a primitive, which combine two solids, and the stack's depth after each step."""
    is_live = (kinds == END).cumsum(1) == 0
    pushes, combines = is_live & (kinds < UNION), is_live & (kinds >= UNION)
    return pushes, combines, pushes.cumsum(1) - combines.cumsum(1)


def _low_bits(number: Int[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Return words whose lowest `number` bits are set. Over 31 is safe, since XLA defines such a shift to give 0."""
    return ~lax.shift_left(jnp.uint32(2**_WORD - 1), jnp.maximum(number, 0).astype(jnp.uint32))
