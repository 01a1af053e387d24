"""How well each of the vocabulary's primitives fits a shape: its volume, its surface, and what is left of them.

A shape is seen as the filled share of 16 x 16 x 16 cells. Every measure is the sum of some field over a primitive's
cells, which is a few matrix products for all primitives at once.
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
MEASURES = 14

_RENDERED_AT_A_TIME = 19  # It divides the vocabulary.
_TINY = 1e-3

Cells = Float[Array, "*n 16 16 16"]


class Placed(NamedTuple):
    """The primitives that a program has so far, whatever it does with them."""

    volume: Cells
    edges: Float[Array, "*n 3 17 17 17"]

    @classmethod
    def of(cls, tokens: Int[Array, "*n"], grid: int) -> "Placed":
        """A token that is no primitive places nothing."""
        volume = renderer.occupancy(renderer.render_primitives(renderer.look_up(tokens), grid), CELLS)
        return cls(volume, abs(_slopes(volume)))

    def join(self, other: "Placed") -> "Placed":
        return jax.tree.map(jnp.maximum, self, other)


class Catalogue:
    """The primitives as cells. A cube or a cylinder is one of a few footprints times one of a few intervals."""

    def __init__(self, grid: int) -> None:
        def describe(tokens: Int[Array, " n"]) -> tuple[Array, ...]:
            volume, edges = Placed.of(tokens, grid)
            sums = [x.reshape(len(tokens), -1).sum(1) for x in (volume, volume**2, edges**2)]
            return volume.max(3), volume.max((1, 2)), jnp.stack(sums, 1)

        spheres = np.flatnonzero(language.instructions()[:, 0] == SPHERE)
        assert spheres[-1] == len(spheres) - 1
        chunks = np.arange(PRIMITIVES).reshape(-1, _RENDERED_AT_A_TIME)
        # This may first be asked for while a step is being traced.
        with jax.core.eval_context():
            described = jax.device_get(jax.jit(functools.partial(lax.map, describe))(chunks))
            self._spheres = np.asarray(
                jax.jit(lambda: Placed.of(jnp.asarray(spheres), grid).volume.reshape(len(spheres), -1))()
            )
        footprints, intervals, sums = (x.reshape(PRIMITIVES, -1) for x in described)
        self._footprints, footprint = np.unique(footprints[len(spheres) :], axis=0, return_inverse=True)
        self._intervals, interval = np.unique(intervals[len(spheres) :], axis=0, return_inverse=True)
        self._places = (interval * len(self._footprints) + footprint).ravel().astype(np.int32)
        self._mass, self._own_overlap, self._area = sums.T

    def sum_over(self, fields: Cells) -> Float[Array, "*n primitives"]:
        flat = fields.reshape(-1, CELLS**2, CELLS)
        slices = (flat.swapaxes(1, 2).reshape(-1, CELLS**2) @ self._footprints.T).reshape(len(flat), CELLS, -1)
        prisms = jnp.einsum("iz,nzf->nif", self._intervals, slices).reshape(len(flat), -1)
        sums = jnp.concatenate([flat.reshape(len(flat), -1) @ self._spheres.T, prisms[:, self._places]], 1)
        return sums.reshape(*fields.shape[:-3], PRIMITIVES)

    def whole_sums(self, shape: Cells) -> Float[Array, "*n 2 primitives"]:
        """Return each primitive's overlap with the shape, and its surface's agreement with the shape's."""
        return self.sum_over(jnp.stack([shape, _outflow(_slopes(shape))], -4))

    def measure(
        self, shape: Cells, whole: Float[Array, "*n 2 primitives"], placed: Placed
    ) -> tuple[list[Float[Array, "*n primitives"]], Float[Array, "*n totals"]]:
        """Return the measures of each primitive, and the shares of the shape that `placed` does not account for.

        Surfaces that face the same way agree, and those of a primitive that was cut out of the shape oppose.
        """
        slopes = _slopes(shape)
        unexplained = jnp.sign(slopes) * jnp.maximum(abs(slopes) - placed.edges, 0)
        missing, excess = jnp.maximum(shape - placed.volume, 0), jnp.maximum(placed.volume - shape, 0)
        sums = self.sum_over(jnp.stack([missing, excess, _outflow(unexplained)], -4))
        (overlap, surface), (gained, removed, fresh) = jnp.unstack(whole, axis=-2), jnp.unstack(sums, axis=-2)

        def total(field: Cells) -> Float[Array, "*n 1"]:
            return field.sum((-3, -2, -1))[..., None] + _TINY

        area, area_left = (total((x**2).sum(-4)) for x in (slopes, unexplained))
        inside, covers = jnp.minimum(overlap / self._own_overlap, 1), jnp.minimum(overlap / total(shape**2), 1)
        likeness, fresh_likeness = surface * lax.rsqrt(self._area * area), fresh * lax.rsqrt(self._area * area_left)
        measures = [
            *(inside, covers, jnp.square(inside**2), jnp.square(covers**2)),
            overlap / (self._mass + total(shape) - overlap),
            *(likeness, abs(likeness), surface / self._area),
            *(fresh_likeness, abs(fresh_likeness), abs(fresh) / self._area),
            *(gained / total(missing), removed / total(excess)),
            jnp.broadcast_to(np.log(self._mass) / 8, overlap.shape),
        ]
        totals = [total(missing) / total(shape), total(excess) / (total(excess) + total(shape)), area_left / area]
        return measures, jnp.sqrt(jnp.concatenate(totals, -1))


catalogue = functools.cache(Catalogue)


def _slopes(cells: Cells) -> Float[Array, "*n 3 17 17 17"]:
    """Return the rise into each cell from the one before it, along each axis, with nothing outside the volume."""
    rows = [(0, 0)] * (cells.ndim - 3)
    before = [jnp.pad(cells, rows + [(1, 0) if other == axis else (0, 1) for other in range(3)]) for axis in range(3)]
    return jnp.pad(cells, rows + [(0, 1)] * 3)[..., None, :, :, :] - jnp.stack(before, -4)


def _outflow(slopes: Float[Array, "*n 3 17 17 17"]) -> Cells:
    """The transpose of `_slopes`: its sum over a primitive is the product of these slopes with the primitive's."""
    x, y, z = jnp.unstack(slopes, axis=-4)
    return (x + y + z)[..., :-1, :-1, :-1] - x[..., 1:, :-1, :-1] - y[..., :-1, 1:, :-1] - z[..., :-1, :-1, 1:]
