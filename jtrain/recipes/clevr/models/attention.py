"""Modules that pass on attention in place of features, in the spirit of Mascharka et al. (2018).

A module can only weight the cells of the stem's feature map, or read what the attended cells hold. A function's name
chooses the kind of its module. The parameters, which say what red or left is, are learned from answers alone. The
modules are so cheap that all rows run side by side.
"""

import enum
import re
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, Scalar

from jtrain.recipes.clevr.models import executor
from jtrain.recipes.clevr.models.layers import FeatureMap, Ids
from jtrain.recipes.clevr.programs import arity

# Adam moves each weight by about the learning rate, so a score made from few weights needs large inputs to keep up.
_THRESHOLD_GAIN, _HALF_SPAN = 4.0, 8.0
_RANKS = 10
_EPSILON = 0.01
"""An amount of attention that counts as none."""

Kind = enum.IntEnum("Kind", "FILTER ORDINAL UNIQUE RELATE SAME INTERSECT UNION QUERY COUNT COMPARE")


class Result(NamedTuple):
    """A module's output: attention over the cells, and a vector for the functions that return a value."""

    attention: Float[Array, "*slots rows cells"]
    value: Float[Array, "*slots rows c"]


class _Params(NamedTuple):
    """The parameters of all modules, stacked by function id."""

    query: Float[Array, "modules c"]
    """The query that cells are compared with."""
    threshold: Float[Array, "modules 1"]
    value: Float[Array, "modules 3 c"]
    """The linear term, the nonlinear term and the bias of the module's value."""
    rank: Float[Array, "modules 3 ranks"] | None
    """A score for each place in the order from the left, the right and the front. Only ordinals have it."""


class _Features(NamedTuple):
    """The stem's output, with its cells in one axis."""

    cells: Float[Array, "rows cells c"]
    coordinates: Float[Array, "2 cells"]
    objectness: Float[Array, "rows cells"]
    """How much of an object each cell counts as."""
    shape: tuple[int, int]


def kind_of(token: str) -> Kind:
    """Choose a module's kind by its function's name. An unknown one is a filter or, with two inputs, a comparison."""
    word = re.split(r"[_\[]", token.replace("filter_ordinal", "ordinal"))[0].upper().replace("EXIST", "COUNT")
    return Kind.__members__.get(word, Kind.COMPARE if arity(token) == 2 else Kind.FILTER)


class AttentionModules(nn.Module):
    """Runs each row's program on the stem's feature map."""

    functions: tuple[str, ...]
    image_channels: int | None = None
    """How many of the channels come from the image, if not all."""

    @nn.compact
    def __call__(self, stem: FeatureMap, programs: Ids) -> Result:
        """Return the outermost module's result."""
        stem, modules = stem.astype(jnp.float32), len(self.functions)
        rows, height, width, channels = stem.shape
        kinds, zeros = [*map(kind_of, self.functions)], nn.initializers.zeros
        # Stored checkpoints have these parameter names.
        weights = _Params(
            self.param("seek", zeros, (modules, channels)),
            self.param("threshold", zeros, (modules, 1)),
            self.param("report", nn.initializers.normal(1), (modules, 3, channels)),
            self.param("rank", zeros, (modules, 3, _RANKS)) if Kind.ORDINAL in kinds else None,
        )
        # Most cells show the background, so after BatchNorm its features are near 0. The features' norm therefore
        # finds the objects even before training.
        learned = nn.Dense(1, kernel_init=zeros, name="salience")(stem)
        energy = (stem[..., : self.image_channels] ** 2).mean(-1, keepdims=True)
        odds = jnp.exp(jnp.clip(learned - 2 + 2 * jnp.log(energy + 1e-3), -20, 20))
        # Neighbours compete, so that an object counts once however many cells it covers.
        objectness = odds / (1 + 9 * nn.avg_pool(odds, (3, 3), padding="SAME"))
        coordinates = jnp.stack(jnp.meshgrid(jnp.linspace(-1, 1, height), jnp.linspace(-1, 1, width), indexing="ij"))
        cells, coordinates = stem.reshape(rows, -1, channels), _HALF_SPAN * coordinates.reshape(2, -1)
        scene = _Features(cells, coordinates, objectness.reshape(rows, -1), (height, width))
        calls = jax.vmap(executor.schedule, (0, None))(programs, tuple(map(arity, self.functions)))
        length = calls.module.shape[1]

        def gather(slots: Result, which: Int[Array, " rows"]) -> Result:
            return Result(*(field[which, jnp.arange(rows)] for field in slots))

        def run(slots: Result, index: Scalar) -> tuple[Result, None]:
            module, first, second = (column[:, index] for column in calls[:3])
            selected = jax.tree.map(lambda table: table[module], weights)
            result = _call(jnp.array(kinds)[module, None], selected, scene, gather(slots, first), gather(slots, second))
            return jax.tree.map(lambda field, new: field.at[index + 1].set(new), slots, result), None

        # The first call is the scene's, which attends to everything.
        slots = Result(jnp.ones((length + 1, rows, height * width)), jnp.zeros((length + 1, rows, channels)))
        attention, value = gather(lax.scan(run, slots, jnp.arange(1, length))[0], calls.total)
        return Result(attention * scene.objectness, value)


def _call(kind: Int[Array, "rows 1"], weights: _Params, scene: _Features, first: Result, second: Result) -> Result:
    """Run one module in each row. Every kind is computed, and the row's own is selected."""
    given, other = first.attention, second.attention
    objects = given * scene.objectness
    amount = objects.sum(-1, keepdims=True)
    focus = objects / (amount + _EPSILON)
    attended = jnp.einsum("bn,bnc->bc", focus, scene.cells)

    similarity = jnp.einsum("bnc,bc->bn", scene.cells, weights.query * jnp.where(kind == Kind.SAME, attended, 1))
    # Relations depend on small differences between these positions.
    along = jnp.matmul(weights.query[:, :2], scene.coordinates, precision="highest")
    scores = jnp.where(kind == Kind.RELATE, along - (along * focus).sum(-1, keepdims=True), similarity)
    if weights.rank is not None:
        ranked = _score_ranks(weights.rank, objects.reshape(-1, *scene.shape))
        scores = jnp.where(kind == Kind.ORDINAL, _THRESHOLD_GAIN * ranked.reshape(scores.shape), scores)
    matches = nn.sigmoid(scores + _THRESHOLD_GAIN * weights.threshold)
    filters, relates = (kind == Kind.FILTER) | (kind == Kind.ORDINAL), (kind == Kind.RELATE) | (kind == Kind.SAME)
    attention = jnp.select(
        [filters, relates, kind == Kind.INTERSECT, kind == Kind.UNION],
        [given * matches, (1 - given) * matches, given * other, given + other - given * other],
        given,
    )

    linear, nonlinear, bias = jnp.moveaxis(weights.value, 1, 0)
    number, difference = linear * amount + nonlinear * jnp.log(amount + 2 * _EPSILON), first.value - second.value
    value = jnp.select(
        [kind == Kind.QUERY, kind == Kind.COUNT, kind == Kind.COMPARE],
        [linear * attended, number / 2, (linear * difference + nonlinear * abs(difference)) / 2],
    )
    return Result(attention, bias + value)


def _score_ranks(weights: Float[Array, "rows 3 ranks"], objects: Float[Array, "rows h w"]) -> Float[Array, "rows h w"]:
    """Score each cell by how many of the attended objects come before its column or its row."""

    def score(order: int, amounts: Float[Array, "rows n"], reverse: bool) -> Float[Array, "rows n"]:
        before = lax.cumsum(amounts, 1, reverse) - amounts / 2 - 0.5
        return (nn.relu(1 - abs(before[..., None] - jnp.arange(_RANKS))) * weights[:, order, None]).sum(-1)

    columns, lines = objects.sum(1), objects.sum(2)
    return (score(0, columns, False) + score(1, columns, True))[:, None] + score(2, lines, True)[..., None]
