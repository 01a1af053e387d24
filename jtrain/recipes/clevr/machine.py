"""Runs a batch of programs as one compiled loop over module calls. Programs are data, so none compiles anything.

A program's stack is resolved beforehand into slots: each call reads one or two earlier slots and writes the next. Rows
then run side by side in groups of like length, each group for as many calls as its longest program has. A loop of such
a length has no automatic gradient, so the way back is written out too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jtrain.data.vocabulary import PAD, START
from jtrain.nn.conv import patches

Maps = Float[Array, "rows h w c"]
Layer = dict[str, Float[Array, "modules ..."]]
"""`kernel` [taps, c] and `bias` [c], for each module."""
Tables = dict[str, Layer]
"""`first` and `second` for every function, and `merge` for those with two inputs."""

_STEM, _SCENE = 0, 1


class Spec(NamedTuple):
    arities: tuple[int, ...]
    """By id. The scene's is the only 0."""
    kernel: int
    residual: bool
    lanes: int
    """How many rows run side by side."""


class Calls(NamedTuple):
    """Call i writes slot i + 1. Slot 0 is the stem's output, and the first call is the scene module on that."""

    module: Int[Array, "*rows calls"]
    first: Int[Array, "*rows calls"]
    second: Int[Array, "*rows calls"]
    total: Int[Array, "*rows"]


def schedule(program: Int[Array, " l"], arities: tuple[int, ...]) -> Calls:
    """Order the calls of any row of ids, as `programs.parse` reads it. All its leaves share one scene module."""
    scene, length = arities.index(0), len(program)
    tokens, positions = jnp.where(program == PAD, scene, program), jnp.arange(length)
    change = jnp.where(tokens == START, 0, jnp.array(arities)[tokens] - 1)
    wanted = 1 + change.cumsum() - change
    is_used = (tokens != START) & (lax.cummin(wanted) > 0)
    is_call = is_used & (tokens != scene)
    slots = jnp.where(is_call, _SCENE + lax.cumsum(is_call.astype(jnp.int32), reverse=True), _SCENE)

    def slot_of_first(matches: Array) -> Int[Array, " l"]:
        return jnp.where(matches.any(1), slots[matches.argmax(1)], _SCENE)

    later = is_used & (positions > positions[:, None])
    # The second input starts where the first one's tree closes, which is when as many inputs are wanted as before.
    columns = tokens, slot_of_first(later), slot_of_first(later & (wanted == wanted[:, None]))
    places = jnp.where(is_call, slots - 1, length + 1)
    module, first, second = (
        jnp.full(length + 1, idle, jnp.int32).at[places].set(column, mode="drop")
        for column, idle in zip(columns, (scene, _STEM, _STEM), strict=True)
    )
    return Calls(module, first, second, 1 + is_call.sum())


def execute(tables: Tables, stem: Maps, programs: Int[Array, "rows l"], spec: Spec) -> Maps:
    """Return the output of each program's outermost module. `spec.lanes` must divide the rows."""
    calls = jax.vmap(functools.partial(schedule, arities=spec.arities))(programs)
    if spec.lanes == len(stem):
        return _run(spec, tables, stem[None], jax.tree.map(lambda x: x[None], calls))[0]
    order = jnp.argsort(calls.total)
    grouped = jax.tree.map(lambda x: x[order].reshape(-1, spec.lanes, *x.shape[1:]), (stem, calls))
    return _run(spec, tables, *grouped).reshape(stem.shape)[jnp.argsort(order)]


class _Tape(NamedTuple):
    """What each call computed. Only the slots of calls that ran are ever written or read."""

    slots: Float[Array, "groups slots lanes h w c"]
    hidden: Float[Array, "groups calls lanes h w c"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(spec: Spec, tables: Tables, stem: Float[Array, "groups lanes h w c"], calls: Calls) -> Array:
    return _forward(spec, tables, stem, calls)[0]


def _forward(spec: Spec, tables: Tables, stem: Array, calls: Calls) -> tuple[Array, tuple[Tables, Calls, _Tape]]:
    groups, _, length = calls.module.shape

    def run_group(group: Array, tape: _Tape) -> _Tape:
        def run_call(index: Array, tape: _Tape) -> _Tape:
            call = _Call(spec, calls, group, index)
            x = call.input(tables, tape.slots)
            hidden = jax.nn.relu(_layer(_rows(tables["first"], call.module), x, spec.kernel))
            y = _layer(_rows(tables["second"], call.module), hidden, spec.kernel)
            y = jax.nn.relu(y + x if spec.residual else y)
            return _Tape(_write(tape.slots, y, group, index + 1), _write(tape.hidden, hidden, group, index))

        tape = tape._replace(slots=_write(tape.slots, stem[group], group, _STEM))
        return lax.fori_loop(0, calls.total[group].max(), run_call, tape)

    blank = _Tape(*(lax.empty((groups, size, *stem.shape[1:]), stem.dtype) for size in (length + 1, length)))
    tape = lax.fori_loop(0, groups, run_group, blank)
    return tape.slots[jnp.arange(groups)[:, None], calls.total, jnp.arange(spec.lanes)], (tables, calls, tape)


def _backward(spec: Spec, saved: tuple[Tables, Calls, _Tape], cotangent: Array) -> tuple[Tables, Array, None]:
    (tables, calls, tape), lanes = saved, jnp.arange(spec.lanes)

    def through(name: str, rows: Array, x: Maps, back: Maps, totals: Tables) -> tuple[Tables, Maps]:
        layer = functools.partial(_layer, kernel=1 if name == "merge" else spec.kernel)
        # The layer's own output is not needed for its gradient, so the compiler drops it.
        gradients, back = jax.vjp(layer, _rows(tables[name], rows), x)[1](back)
        return totals | {name: jax.tree.map(lambda a, b: a.at[rows].add(b), totals[name], gradients)}, back

    def undo_group(totals: Tables, group: Array) -> tuple[Tables, Maps]:
        most = calls.total[group].max()

        def undo_call(done: Array, carry: tuple[Tables, Array]) -> tuple[Tables, Array]:
            (totals, slots), index = carry, most - 1 - done
            call = _Call(spec, calls, group, index)
            x, hidden = call.input(tables, tape.slots), tape.hidden[group, index]
            outer = jnp.where(tape.slots[group, index + 1] > 0, slots[index + 1], 0)
            totals, back = through("second", call.module, hidden, outer, totals)
            totals, back = through("first", call.module, x, jnp.where(hidden > 0, back, 0), totals)
            back = back + outer if spec.residual else back

            def undo_merge(_: Array, carry: tuple[Tables, Array, Maps]) -> tuple[Tables, Array, Maps]:
                totals, slots, back = carry
                merged = jnp.where(call.is_binary & (x > 0), back, 0)
                totals, both = through("merge", call.merge, call.both(tape.slots), merged, totals)
                first, second = jnp.split(both, 2, axis=-1)
                return totals, slots.at[call.second, lanes].add(second), jnp.where(call.is_binary, first, back)

            # A loop of one turn or none, since a conditional would copy the buffers that it changes.
            turns = call.is_binary.any().astype(jnp.int32)
            totals, slots, back = lax.fori_loop(0, turns, undo_merge, (totals, slots, back))
            return totals, slots.at[call.first, lanes].add(back)

        slots = (
            jnp.zeros_like(tape.slots, shape=tape.slots.shape[1:]).at[calls.total[group], lanes].set(cotangent[group])
        )
        totals, slots = lax.fori_loop(0, most, undo_call, (totals, slots))
        return totals, slots[_STEM]

    totals, stem = lax.scan(undo_group, jax.tree.map(jnp.zeros_like, tables), jnp.arange(len(cotangent)))
    return totals, stem, None


_run.defvjp(_forward, _backward)


class _Call:
    """One call in each lane of a group. A lane whose program has ended runs an idle one, which nothing reads."""

    def __init__(self, spec: Spec, calls: Calls, group: Int[Array, ""], index: Int[Array, ""]) -> None:
        self._group, self._lanes = group, jnp.arange(spec.lanes)
        self.module, self.first, self.second = (column[group, :, index] for column in calls[:3])
        has_two = jnp.array(spec.arities) == 2
        self.is_binary = has_two[self.module][:, None, None, None]
        self.merge = jnp.maximum(has_two.cumsum()[self.module] - 1, 0)

    def both(self, slots: Array) -> Float[Array, "lanes h w 2*c"]:
        return jnp.concatenate([slots[self._group, which, self._lanes] for which in (self.first, self.second)], -1)

    def input(self, tables: Tables, slots: Array) -> Maps:
        def merged() -> Maps:
            x = jax.nn.relu(_layer(_rows(tables["merge"], self.merge), self.both(slots), 1))
            return jnp.where(self.is_binary, x, plain())

        def plain() -> Maps:
            return slots[self._group, self.first, self._lanes]

        return lax.cond(self.is_binary.any(), merged, plain)


def _layer(weights: Layer, x: Maps, kernel: int) -> Maps:
    """Convolve each row with weights of its own."""
    kernels, bias = weights["kernel"].astype(x.dtype), weights["bias"].astype(x.dtype)
    y = patches(x, kernel, kernel, 1).reshape(len(x), -1, kernels.shape[1]) @ kernels + bias[:, None]
    return y.reshape(*x.shape[:3], -1)


def _rows(layer: Layer, modules: Int[Array, " lanes"]) -> Layer:
    return {name: table[modules] for name, table in layer.items()}


def _write(buffer: Array, maps: Maps, group: Any, index: Any) -> Array:
    return lax.dynamic_update_slice(buffer, maps[None, None], (group, index, 0, 0, 0, 0))
