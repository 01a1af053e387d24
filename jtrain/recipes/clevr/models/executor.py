"""Runs a batch of programs on residual modules, as one compiled loop. Programs are data, so none causes a compilation.

Each program's stack is first resolved into slots: a call reads one or two earlier slots and writes the next. Rows then
run side by side in groups of similar length, each group for as many calls as its longest program has. JAX cannot
differentiate a loop of dynamic length in reverse mode, so the backward pass is written by hand.

Each device runs its own rows, for as long as they need, and adds up its own gradients of the weight tables.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike
from jaxtyping import Float, Int, Scalar

from jtrain.data.vocabulary import PAD, START
from jtrain.nn.cpu_kernels.gradients import call_with_gradient
from jtrain.recipes.clevr.models.row_conv import FeatureMap, Layer, RowConv

Tables = dict[str, Layer]
"""`first` and `second` for every function, and `merge` for those with two inputs."""

_STEM, _SCENE = 0, 1
_MERGE = RowConv(1, by_columns=False)


class Options(NamedTuple):
    """What `execute` is compiled for."""

    arities: tuple[int, ...]
    """The number of inputs of each function, by id. Only `scene` has 0."""
    conv: RowConv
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
    """Order the calls of any row of ids, as `programs.parse` reads it. All leaves share one call of `scene`."""
    scene, length = arities.index(0), len(program)
    tokens, positions = jnp.where(program == PAD, scene, program), jnp.arange(length)
    change = jnp.where(tokens == START, 0, jnp.array(arities)[tokens] - 1)
    open_inputs = 1 + change.cumsum() - change
    is_used = (tokens != START) & (lax.cummin(open_inputs) > 0)
    is_call = is_used & (tokens != scene)
    slots = jnp.where(is_call, _SCENE + lax.cumsum(is_call.astype(jnp.int32), reverse=True), _SCENE)

    def slot_of_first(matches: Array) -> Int[Array, " l"]:
        return jnp.where(matches.any(1), slots[matches.argmax(1)], _SCENE)

    later = is_used & (positions > positions[:, None])
    # The second input starts where the first one's tree closes, which is when as many inputs are open as before.
    columns = tokens, slot_of_first(later), slot_of_first(later & (open_inputs == open_inputs[:, None]))
    destinations = jnp.where(is_call, slots - 1, length + 1)
    module, first, second = (
        jnp.full(length + 1, idle, jnp.int32).at[destinations].set(column, mode="drop")
        for column, idle in zip(columns, (scene, _STEM, _STEM), strict=True)
    )
    return Calls(module, first, second, 1 + is_call.sum())


def execute(tables: Tables, stem: FeatureMap, programs: Int[Array, "rows l"], options: Options) -> FeatureMap:
    """Return the output of each program's outermost module. `options.lanes` must divide the rows."""
    calls = jax.vmap(schedule, (0, None))(programs, options.arities)
    tables = tables | {name: options.conv.arrange(tables[name]) for name in ("first", "second")}
    if options.lanes == len(stem):
        return _run(options, tables, stem[None], jax.tree.map(lambda x: x[None], calls))[0]
    order = jnp.argsort(calls.total)
    grouped = jax.tree.map(lambda x: x[order].reshape(-1, options.lanes, *x.shape[1:]), (stem, calls))
    return _run(options, tables, *grouped).reshape(stem.shape)[jnp.argsort(order)]


class _Tape(NamedTuple):
    """The activations of each call, for the backward pass. Only slots of calls that ran are written or read."""

    slots: Float[Array, "groups slots lanes h w c"]
    hidden: Float[Array, "groups calls lanes h w c"]


def _run(options: Options, tables: Tables, stem: Float[Array, "groups lanes h w c"], calls: Calls) -> Array:
    forward, backward = functools.partial(_forward, options), functools.partial(_backward, options)
    return call_with_gradient(forward, backward, tables, stem, calls)


def _forward(options: Options, tables: Tables, stem: Array, calls: Calls) -> tuple[Array, tuple[Tables, Calls, _Tape]]:
    groups, _, length = calls.module.shape

    def run_group(group: Array, tape: _Tape) -> _Tape:
        def run_call(index: Array, tape: _Tape) -> _Tape:
            call = _Call(options, calls, group, index)
            x = call.input(tables, tape.slots)
            hidden = jax.nn.relu(options.conv.apply(_gather(tables["first"], call.module), x))
            y = options.conv.apply(_gather(tables["second"], call.module), hidden)
            y = jax.nn.relu(y + x if options.residual else y)
            return _Tape(_store(tape.slots, y, group, index + 1), _store(tape.hidden, hidden, group, index))

        tape = tape._replace(slots=_store(tape.slots, stem[group], group, _STEM))
        return lax.fori_loop(0, calls.total[group].max(), run_call, tape)

    empty = _Tape(*(_empty((groups, size, *stem.shape[1:]), stem.dtype) for size in (length + 1, length)))
    tape = lax.fori_loop(0, groups, run_group, empty)
    return tape.slots[jnp.arange(groups)[:, None], calls.total, jnp.arange(options.lanes)], (tables, calls, tape)


def _backward(options: Options, saved: tuple[Tables, Calls, _Tape], cotangent: Array) -> tuple[Tables, Array]:
    (tables, calls, tape), lanes = saved, jnp.arange(options.lanes)

    def layer_vjp(name: str, rows: Array, x: FeatureMap, grad: FeatureMap, grads: Tables) -> tuple[Tables, FeatureMap]:
        conv = _MERGE if name == "merge" else options.conv
        row_grads, grad = conv.gradients(_gather(tables[name], rows), x, grad)
        return grads | {name: jax.tree.map(lambda a, b: a.at[rows].add(b), grads[name], row_grads)}, grad

    def backward_group(grads: Tables, group: Array) -> tuple[Tables, FeatureMap]:
        count = calls.total[group].max()

        def backward_call(done: Array, carry: tuple[Tables, Array]) -> tuple[Tables, Array]:
            (grads, slots), index = carry, count - 1 - done
            call = _Call(options, calls, group, index)
            x, hidden = call.input(tables, tape.slots), tape.hidden[group, index]
            output_grad = jnp.where(tape.slots[group, index + 1] > 0, slots[index + 1], 0)
            grads, grad = layer_vjp("second", call.module, hidden, output_grad, grads)
            grads, grad = layer_vjp("first", call.module, x, jnp.where(hidden > 0, grad, 0), grads)
            grad = grad + output_grad if options.residual else grad

            def backward_merge(_: Array, carry: tuple[Tables, Array, FeatureMap]) -> tuple[Tables, Array, FeatureMap]:
                grads, slots, grad = carry
                merged = jnp.where(call.is_binary & (x > 0), grad, 0)
                grads, both = layer_vjp("merge", call.merge, call.both(tape.slots), merged, grads)
                first, second = jnp.split(both, 2, axis=-1)
                return grads, slots.at[call.second, lanes].add(second), jnp.where(call.is_binary, first, grad)

            # A loop that runs once or not at all, because a conditional would copy the buffers that it changes.
            iterations = call.is_binary.any().astype(jnp.int32)
            grads, slots, grad = lax.fori_loop(0, iterations, backward_merge, (grads, slots, grad))
            return grads, slots.at[call.first, lanes].add(grad)

        slots = jnp.zeros_like(tape.slots[0]).at[calls.total[group], lanes].set(cotangent[group])
        grads, slots = lax.fori_loop(0, count, backward_call, (grads, slots))
        return grads, slots[_STEM]

    grads, stem = lax.scan(backward_group, jax.tree.map(jnp.zeros_like, tables), jnp.arange(len(cotangent)))
    return grads, stem


class _Call:
    """One call in each lane of a group. A lane whose program has ended runs an idle one, which nothing reads."""

    def __init__(self, options: Options, calls: Calls, group: Scalar, index: Scalar) -> None:
        self._group, self._lanes = group, jnp.arange(options.lanes)
        self.module, self.first, self.second = (column[group, :, index] for column in calls[:3])
        has_two = jnp.array(options.arities) == 2
        self.is_binary = has_two[self.module][:, None, None, None]
        self.merge = jnp.maximum(has_two.cumsum()[self.module] - 1, 0)

    def both(self, slots: Array) -> Float[Array, "lanes h w 2*c"]:
        return jnp.concatenate([slots[self._group, which, self._lanes] for which in (self.first, self.second)], -1)

    def input(self, tables: Tables, slots: Array) -> FeatureMap:
        def merged() -> FeatureMap:
            x = jax.nn.relu(_MERGE.apply(_gather(tables["merge"], self.merge), self.both(slots)))
            return jnp.where(self.is_binary, x, plain())

        def plain() -> FeatureMap:
            return slots[self._group, self.first, self._lanes]

        return lax.cond(self.is_binary.any(), merged, plain)


def _gather(layer: Layer, modules: Int[Array, " lanes"]) -> Layer:
    return {name: table[modules] for name, table in layer.items()}


def _empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Like `lax.empty`, which JAX 0.10 batches under every `vmap`. `jax.jacfwd` would then refuse the output."""
    allocate = custom_vmap(lambda: lax.empty(shape, dtype))
    allocate.def_vmap(lambda size, is_batched: (allocate(), False))
    return allocate()


def _store(buffer: Array, maps: FeatureMap, group: Any, index: Any) -> Array:
    return lax.dynamic_update_slice(buffer, maps[None, None], (group, index, 0, 0, 0, 0))
