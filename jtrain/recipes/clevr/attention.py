"""Modules that pass on attention in place of features, in the spirit of Mascharka et al. (2018).

A module can only weigh the cells of the stem's map, or read what the attended ones hold. A function's name chooses its
module's form, and its weights, which say what red or left is, are learned from answers alone. The modules are so cheap
that all rows run side by side.
"""

import enum
import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jtrain.recipes.clevr import machine
from jtrain.recipes.clevr.layers import Maps
from jtrain.recipes.clevr.programs import arity

# Adam moves each weight by about the learning rate, so a score made from few weights needs large inputs to keep up.
_THRESHOLD_GAIN, _HALF_SPAN = 4.0, 8.0
_RANKS = 10
_NOTHING = 0.01
"""An amount of attention that is as good as none."""

Form = enum.IntEnum("Form", "FILTER ORDINAL UNIQUE RELATE SAME INTERSECT UNION QUERY COUNT COMPARE")


class Result(NamedTuple):
    attention: Float[Array, "*slots rows cells"]
    value: Float[Array, "*slots rows c"]


class _Weights(NamedTuple):
    seek: Float[Array, "modules c"]
    threshold: Float[Array, "modules 1"]
    report: Float[Array, "modules 3 c"]
    rank: Float[Array, "modules 3 ranks"] | None
    """A score for each place in the order from the left, the right and the front. Only ordinals have it."""


class _Scene(NamedTuple):
    cells: Float[Array, "rows cells c"]
    places: Float[Array, "2 cells"]
    objects: Float[Array, "rows cells"]
    """How much of an object each cell counts as."""
    shape: tuple[int, int]


def form_of(token: str) -> Form:
    """A function of any other name is a filter or, with two inputs, a comparison."""
    word = (
        token.replace("filter_ordinal", "ordinal").replace("[", "_").partition("_")[0].upper().replace("EXIST", "COUNT")
    )
    return Form.__members__.get(word, Form.COMPARE if arity(token) == 2 else Form.FILTER)


class AttentionModules(nn.Module):
    functions: tuple[str, ...]
    seen: int | None = None
    """How many of the channels come from the image, if not all."""

    @nn.compact
    def __call__(self, stem: Maps, programs: Int[Array, "b l"]) -> Result:
        """Return the outermost module's result."""
        stem, modules = stem.astype(jnp.float32), len(self.functions)
        rows, height, width, channels = stem.shape
        has_ordinals = Form.ORDINAL in map(form_of, self.functions)
        weights = _Weights(
            self.param("seek", nn.initializers.zeros, (modules, channels)),
            self.param("threshold", nn.initializers.zeros, (modules, 1)),
            self.param("report", nn.initializers.normal(1), (modules, 3, channels)),
            self.param("rank", nn.initializers.zeros, (modules, 3, _RANKS)) if has_ordinals else None,
        )
        # A normalised stem is faint on the background, which most cells show, so its strength finds objects untaught.
        learned = nn.Dense(1, kernel_init=nn.initializers.zeros, name="salience")(stem)
        odds = jnp.exp(
            jnp.clip(learned - 2 + 2 * jnp.log((stem[..., : self.seen] ** 2).mean(-1, keepdims=True) + 1e-3), -20, 20)
        )
        # Neighbours compete, so that an object counts once however many cells it covers.
        objects = odds / (1 + 9 * nn.avg_pool(odds, (3, 3), padding="SAME"))
        places = jnp.stack(jnp.meshgrid(jnp.linspace(-1, 1, height), jnp.linspace(-1, 1, width), indexing="ij"))
        scene = _Scene(
            stem.reshape(rows, -1, channels),
            _HALF_SPAN * places.reshape(2, -1),
            objects.reshape(rows, -1),
            (height, width),
        )
        return _execute(weights, scene, programs, self.functions)


def _execute(weights: _Weights, scene: _Scene, programs: Int[Array, "b l"], functions: tuple[str, ...]) -> Result:
    calls = jax.vmap(functools.partial(machine.schedule, arities=tuple(map(arity, functions))))(programs)
    forms, (rows, length) = jnp.array([*map(form_of, functions)]), calls.module.shape

    def read(slots: Result, which: Int[Array, " rows"]) -> Result:
        return Result(*(field[which, jnp.arange(rows)] for field in slots))

    def run(slots: Result, index: Int[Array, ""]) -> tuple[Result, None]:
        module, first, second = (column[:, index] for column in calls[:3])
        own = jax.tree.map(lambda table: table[module], weights)
        result = _call(forms[module, None], own, scene, read(slots, first), read(slots, second))
        return Result(*(field.at[index + 1].set(new) for field, new in zip(slots, result, strict=True))), None

    # The first call is the scene's, which attends to everything.
    slots = Result(jnp.ones((length + 1, *scene.objects.shape)), jnp.zeros((length + 1, *scene.cells[:, 0].shape)))
    attention, value = read(lax.scan(run, slots, jnp.arange(1, length))[0], calls.total)
    return Result(attention * scene.objects, value)


def _call(form: Int[Array, "rows 1"], weights: _Weights, scene: _Scene, first: Result, second: Result) -> Result:
    given, other = first.attention, second.attention
    amount = (given * scene.objects).sum(-1, keepdims=True)
    focus = given * scene.objects / (amount + _NOTHING)
    held = jnp.einsum("bn,bnc->bc", focus, scene.cells)

    likeness = jnp.einsum("bnc,bc->bn", scene.cells, weights.seek * jnp.where(form == Form.SAME, held, 1))
    along = weights.seek[:, :2] @ scene.places
    scores = jnp.where(form == Form.RELATE, along - (along * focus).sum(-1, keepdims=True), likeness)
    if weights.rank is not None:
        ranked = _score_ranks(weights.rank, (given * scene.objects).reshape(-1, *scene.shape))
        scores = jnp.where(form == Form.ORDINAL, _THRESHOLD_GAIN * ranked.reshape(scores.shape), scores)
    found = jax.nn.sigmoid(scores + _THRESHOLD_GAIN * weights.threshold)
    attention = jnp.select(
        [
            (form == Form.FILTER) | (form == Form.ORDINAL),
            (form == Form.RELATE) | (form == Form.SAME),
            form == Form.INTERSECT,
            form == Form.UNION,
        ],
        [given * found, (1 - given) * found, given * other, given + other - given * other],
        given,
    )

    linear, curved, own = jnp.moveaxis(weights.report, 1, 0)
    number, difference = linear * amount + curved * jnp.log(amount + 2 * _NOTHING), first.value - second.value
    value = jnp.select(
        [form == Form.QUERY, form == Form.COUNT, form == Form.COMPARE],
        [linear * held, number / 2, (linear * difference + curved * abs(difference)) / 2],
    )
    return Result(attention, own + value)


def _score_ranks(weights: Float[Array, "rows 3 ranks"], objects: Float[Array, "rows h w"]) -> Float[Array, "rows h w"]:
    """Score each cell by how many of the attended objects come before its column or its row."""

    def score(order: int, amounts: Float[Array, "rows n"], reverse: bool) -> Float[Array, "rows n"]:
        before = lax.cumsum(amounts, 1, reverse) - amounts / 2 - 0.5
        return (nn.relu(1 - abs(before[..., None] - jnp.arange(_RANKS))) * weights[:, order, None]).sum(-1)

    columns, lines = objects.sum(1), objects.sum(2)
    return (score(0, columns, False) + score(1, columns, True))[:, None] + score(2, lines, True)[..., None]
