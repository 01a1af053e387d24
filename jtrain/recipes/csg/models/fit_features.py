"""Fixed features of how well each of the vocabulary's primitives fits a shape. The matcher learns how to weigh them.

The features compare volumes and surfaces, both for the whole shape and for the part that the program has not yet
covered. Shapes are pooled to 16 x 16 x 16 cells. Every feature comes from the sum of some field over a primitive's
cells, so a few matrix products compute it for all the primitives at once.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from jtrain.recipes.csg import language, renderer
from jtrain.recipes.csg.language import PRIMITIVES, SPHERE

CELLS = 16
FEATURES = 14

_CHUNK_SIZE = 19  # A divisor of PRIMITIVES.
_EPSILON = 1e-3

Cells = Float[Array, "*n 16 16 16"]
Gradient = Float[Array, "*n 3 17 17 17"]
FitFeatures = Float[Array, "*n features primitives"]


class Coverage(NamedTuple):
    """The volume and the surface of all the primitives that a program has so far, whatever its operators are."""

    volume: Cells
    edges: Gradient

    @classmethod
    def of(cls, tokens: Int[Array, "*n"], grid: int) -> "Coverage":
        """Return what each token covers alone. That is nothing, unless it is a primitive."""
        volume = renderer.occupancy(renderer.render_primitives(renderer.to_instructions(tokens), grid), CELLS)
        return cls(volume, abs(_gradient(volume)))

    def union(self, other: "Coverage") -> "Coverage":
        return jax.tree.map(jnp.maximum, self, other)


class PrimitiveTable:
    """The cells of every primitive, in a form that makes sums over them cheap. Get one from `primitive_table`.

    Spheres are stored whole. A cube or a cylinder is the outer product of a footprint in x and y and an interval in z,
    and there are few distinct footprints and intervals.
    """

    def __init__(self, grid: int) -> None:
        def describe(tokens: Int[Array, " n"]) -> tuple[Array, ...]:
            volume, edges = Coverage.of(tokens, grid)
            sums = [x.reshape(len(tokens), -1).sum(1) for x in (volume, volume**2, edges**2)]
            return volume.max(3), volume.max((1, 2)), jnp.stack(sums, 1)

        spheres = np.count_nonzero(language.instructions()[:, 0] == SPHERE)  # They are the first tokens.
        chunks = np.arange(PRIMITIVES).reshape(-1, _CHUNK_SIZE)
        # The table may first be needed while a step is being traced, and must hold concrete values even then.
        with jax.core.eval_context():
            described = jax.device_get(jax.jit(functools.partial(lax.map, describe))(chunks))
            volumes = np.asarray(jax.jit(lambda: Coverage.of(jnp.arange(spheres), grid).volume)())
        self._spheres = volumes.reshape(spheres, -1)
        footprints, intervals, sums = (x.reshape(PRIMITIVES, -1) for x in described)
        self._footprints, footprint = _unique_rows(footprints[spheres:])
        self._intervals, interval = _unique_rows(intervals[spheres:])
        self._prism_index = (interval * len(self._footprints) + footprint).ravel().astype(np.int32)
        self._volume, self._self_overlap, self._area = sums.T

    def sum_over(self, fields: Cells) -> Float[Array, "*n primitives"]:
        """Return the dot product of each field with every primitive's cells."""
        flat = fields.reshape(-1, CELLS**2, CELLS)
        # Neighbouring primitives differ by a few cells in thousands, which an accelerator's default would round away.
        with jax.default_matmul_precision("highest"):
            slices = (flat.swapaxes(1, 2).reshape(-1, CELLS**2) @ self._footprints.T).reshape(len(flat), CELLS, -1)
            prisms = jnp.einsum("iz,nzf->nif", self._intervals, slices).reshape(len(flat), -1)
            sums = jnp.concatenate([flat.reshape(len(flat), -1) @ self._spheres.T, prisms[:, self._prism_index]], 1)
        return sums.reshape(*fields.shape[:-3], PRIMITIVES)

    def shape_sums(self, shape: Cells) -> Float[Array, "*n 2 primitives"]:
        """Return each primitive's overlap with the shape, and the dot product of its gradient with the shape's.

        The second measures how well the surfaces agree. It is negative for a primitive that was cut out of the shape.
        """
        return self.sum_over(jnp.stack([shape, _gradient_transpose(_gradient(shape))], -4))

    def features(
        self, shape: Cells, shape_sums: Float[Array, "*n 2 primitives"], coverage: Coverage
    ) -> tuple[FitFeatures, Float[Array, "*n 3"]]:
        """Return every primitive's features, and three residuals that say how much of the shape is left to explain.

        The residuals are the square roots of the shares of missing volume, excess volume and uncovered surface.
        """
        gradient = _gradient(shape)
        uncovered = jnp.sign(gradient) * jnp.maximum(abs(gradient) - coverage.edges, 0)
        missing, excess = jnp.maximum(shape - coverage.volume, 0), jnp.maximum(coverage.volume - shape, 0)
        sums = self.sum_over(jnp.stack([missing, excess, _gradient_transpose(uncovered)], -4))
        overlap, surface = jnp.unstack(shape_sums, axis=-2)
        gained, removed, new_surface = jnp.unstack(sums, axis=-2)

        def total(field: Cells) -> Float[Array, "*n 1"]:
            return field.sum((-3, -2, -1))[..., None] + _EPSILON

        area, area_left = (total((x**2).sum(-4)) for x in (gradient, uncovered))
        precision, recall = jnp.minimum(overlap / self._self_overlap, 1), jnp.minimum(overlap / total(shape**2), 1)
        cosine, new_cosine = surface * lax.rsqrt(self._area * area), new_surface * lax.rsqrt(self._area * area_left)
        features = jnp.broadcast_arrays(
            *(precision, recall, precision**4, recall**4),
            overlap / (self._volume + total(shape) - overlap),
            *(cosine, abs(cosine), surface / self._area),
            *(new_cosine, abs(new_cosine), abs(new_surface) / self._area),
            *(gained / total(missing), removed / total(excess)),
            np.log(self._volume) / 8,
        )
        residuals = [total(missing) / total(shape), total(excess) / (total(excess) + total(shape)), area_left / area]
        return jnp.stack(features, -2), jnp.sqrt(jnp.concatenate(residuals, -1))


primitive_table = functools.cache(PrimitiveTable)


def _gradient(cells: Cells) -> Gradient:
    """Return the finite differences along each axis, taking everything outside the volume as 0."""
    rows = [(0, 0)] * (cells.ndim - 3)
    before = [jnp.pad(cells, rows + [(1, 0) if other == axis else (0, 1) for other in range(3)]) for axis in range(3)]
    return jnp.pad(cells, rows + [(0, 1)] * 3)[..., None, :, :, :] - jnp.stack(before, -4)


def _gradient_transpose(gradient: Gradient) -> Cells:
    """Apply the transpose of `_gradient`. The result's sum over a primitive is the dot product of the two gradients."""
    x, y, z = jnp.unstack(gradient, axis=-4)
    return (x + y + z)[..., :-1, :-1, :-1] - x[..., 1:, :-1, :-1] - y[..., :-1, 1:, :-1] - z[..., :-1, :-1, 1:]


def _unique_rows(rows: Float[np.ndarray, "n d"]) -> tuple[Float[np.ndarray, "unique d"], Int[np.ndarray, " n"]]:
    """Return the distinct rows, and each row's place among them. Comparing bytes is far quicker than `axis=0`."""
    _, firsts, places = np.unique([row.tobytes() for row in rows], return_index=True, return_inverse=True)
    return rows[firsts], places
