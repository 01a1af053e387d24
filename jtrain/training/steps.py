"""`train_step`, `eval_step`, and the other pure functions that the training loop compiles."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from jtrain.contract.checks import checked_loss, checked_refresh, completed_batch
from jtrain.contract.per_device import per_device
from jtrain.contract.recipe import Batch, Step, Variables
from jtrain.contract.terms import Terms
from jtrain.errors import InputError
from jtrain.evaluation.steps import validation_terms
from jtrain.nn.collectives import device_index, over_axis, own_copy, sum_over_devices
from jtrain.schema.core import Config
from jtrain.training.optimizers.building import Params
from jtrain.training.optimizers.grouping import global_norm
from jtrain.training.state import BestMetric, TrainState

Counts = dict[str, Float[Array, ""]]


class StepReport(NamedTuple):
    """What `train_step` tells of one update.

    Example:
        >>> state = jtrain.create_state("xor")
        >>> state, report = jax.jit(jtrain.train_step)(state, next(jtrain.batches(state)))
        >>> int(report.terms["loss"].count), int(report.skipped)
        (4, 0)
    """

    terms: Terms
    """The recipe's losses and metrics, summed over all micro-batches and devices."""
    gradient_norm: Float[Array, ""]
    """The norm before clipping."""
    learning_rate: Float[Array, ""]
    skipped: Int[Array, ""]
    """How many steps so far have made no update, since their loss or gradient was not finite."""
    skipped_in_a_row: Int[Array, ""]


def train_step(state: TrainState, batch: Batch, axis_name: str | None = None) -> tuple[TrainState, StepReport]:
    """Make one optimiser update. The function is pure, so `jax.jit`, `lax.scan` and `jax.pmap` all take it.

    If any gradient or loss is not finite, the parameters, optimiser and statistics all stay as they were.

    Args:
        state: What `create_state`, `Run.state` or an earlier step gave.
        batch: Arrays with a row for each example, of all micro-batches together. Without `mask`, all rows count.
        axis_name: The axis of the `pmap` that the call is under. Gradients and statistics are combined over it.

    Example:
        >>> state = jtrain.create_state("xor")
        >>> batch = {"x": np.float32([[0, 1], [1, 1]]), "y": np.float32([[1, 0], [0, 1]])}
        >>> state, report = jax.jit(jtrain.train_step)(state, batch)
        >>> int(state.step)
        1
    """
    devices = state.job.devices
    with over_axis(axis_name), devices.tracing(state):
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        # A recipe that knows of devices draws for each row, from a key that all share.
        key = jax.random.fold_in(key, 0 if state.recipe.per_device else device_index())
        # Read from one array, the keys of all dropout layers are derived in a few kernels, and not in two for each.
        key = lax.optimization_barrier(key)
        # The optimiser's state is left out, so that it stays sharded.
        shared = devices.for_use(state.replace(opt_state=None, ema=None)), key
        batch = completed_batch(batch)
        gradients, terms, collections = per_device(_summed_gradients, shared, batch, recipe=state.recipe)

        norm = global_norm(gradients)
        is_finite = jnp.isfinite(norm + sum(term.total for term in terms.values() if term.weight))
        learning_rate = state.learning_rate
        state = state.apply_gradients(grads=gradients, is_finite=is_finite, collections=collections)
        state = devices.for_storage(state)
    return state, StepReport(terms, norm, learning_rate, state.skipped, state.skipped_in_a_row)


def eval_step(state: TrainState, batch: Batch, axis_name: str | None = None) -> Terms:
    """Return a batch's losses and metrics as validation finds them: with no dropout, and at any moving average.

    Its arguments are those of `train_step`. Metrics that need the host, such as an error rate, are `Run.evaluate`'s.

    Example:
        >>> state = jtrain.create_state("xor")
        >>> found = [jax.jit(jtrain.eval_step)(state, batch) for batch in jtrain.batches(state, "valid")]
        >>> terms = jax.tree.map(lambda *parts: sum(parts), *found)
        >>> bool(0 <= terms["accuracy"].mean <= 1)
        True
    """
    devices = state.job.devices
    with over_axis(axis_name), devices.tracing(state):
        return validation_terms(devices.for_use(state.swap_ema().variables), batch, recipe=state.recipe)


def after_eval(state: TrainState, costs: dict[str, Float[Array, ""]], *, config: Config) -> TrainState:
    """Update the plateau rule and early stopping. `costs` has their metrics, signed so that lower is better."""
    if "plateau" in costs:
        tracker = state.plateau.observe(costs["plateau"], config.plateau.threshold)
        cut = tracker.bad_evaluations > config.plateau.patience
        lowered = jnp.maximum(state.rate_scale * config.plateau.factor, config.plateau.min_scale)
        tracker = BestMetric(tracker.best, jnp.where(cut, 0, tracker.bad_evaluations))
        state = state.replace(plateau=tracker, rate_scale=jnp.where(cut, lowered, state.rate_scale))
    if "early_stopping" in costs:
        tracker = state.early_stopping.observe(costs["early_stopping"], config.early_stopping.threshold)
        state = state.replace(early_stopping=tracker)
    return state


def refresh_step(state: TrainState, batch: Batch) -> TrainState:
    """Apply `Recipe.refresh` to one batch, before a round begins."""
    variables = state.job.devices.for_use(state.variables)
    changed = per_device(functools.partial(checked_refresh, state.recipe), variables, batch, recipe=state.recipe)
    return state.replace(collections=state.collections | changed)


def reset_for_round(state: TrainState) -> TrainState:
    """Restart what the recipe's `Rounds` ask for: early stopping, and the optimiser with its schedule and plateau."""
    rounds = state.job.rounds
    assert rounds is not None
    if rounds.stop_early:
        state = state.replace(early_stopping=BestMetric.fresh())
    if not rounds.reset_optimizer:
        return state
    opt_state = state.tx.init(state.optimizer.trainable(state.params))
    return state.replace(
        opt_state=opt_state, updates=jnp.int32(0), rate_scale=jnp.float32(1), plateau=BestMetric.fresh()
    )


def _summed_gradients(shared: tuple[TrainState, PRNGKeyArray], batch: Batch) -> tuple[Params, Terms, Variables]:
    """Return the gradients and terms of all micro-batches on all devices, and the new collections."""
    state, key = shared
    trainable = own_copy(state.optimizer.trainable(state.params))
    if state.optimizer.accumulate == 1:
        gradients, (terms, collections) = _gradients(state, trainable, state.collections, batch, key, None)
    else:
        gradients, terms, collections = _accumulate(state, trainable, batch, key)
    return *sum_over_devices((gradients, terms)), collections


def _forward(
    state: TrainState, trainable: Params, collections: Variables, batch: Batch, key: PRNGKeyArray
) -> tuple[Terms, Variables]:
    variables = {"params": state.optimizer.merge(state.params, trainable), **collections}
    progress = (state.updates - state.optimizer.origin + 1) / jnp.maximum(state.hyperparameters.steps, 1)
    step = Step(training=True, key=key, number=state.step, progress=progress)
    terms, changed = checked_loss(state.recipe, variables, batch, step)
    return terms, collections | changed


def _gradients(
    state: TrainState,
    trainable: Params,
    collections: Variables,
    batch: Batch,
    key: PRNGKeyArray,
    counts: Counts | None,
) -> tuple[Params, tuple[Terms, Variables]]:
    """Differentiate this micro-batch's share of the loss. With accumulation, `counts` cover the whole update."""

    def partial_loss(trainable: Params) -> tuple[Float[Array, ""], tuple[Terms, Variables]]:
        terms, changed = _forward(state, trainable, collections, batch, key)
        divisors = lax.stop_gradient(counts or sum_over_devices(_counts(terms)))
        shares = [
            term.weight * term.total / (1 if term.summed else jnp.where(divisors[name] > 0, divisors[name], 1))
            for name, term in terms.items()
            if term.weight
        ]
        return jnp.sum(jnp.array(shares)), (terms, changed)

    return jax.grad(partial_loss, has_aux=True)(trainable)


def _accumulate(
    state: TrainState, trainable: Params, batch: Batch, key: PRNGKeyArray
) -> tuple[Params, Terms, Variables]:
    size = state.optimizer.accumulate
    if len(batch["mask"]) % size:
        raise InputError(f"A batch's {len(batch['mask'])} rows do not divide into optimizer.accumulate={size} parts.")
    # Rows go to the micro-batches in turn, so that each stays on its device and padding is spread evenly.
    micro_batches = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]).swapaxes(0, 1), batch)
    scanned = micro_batches, jax.random.split(key, size)
    add_up: Callable = functools.partial(jax.tree.map, lambda x: x.sum(0))

    # Each term has its own divisor, so they must be known before any gradient is added. Counts nearly always
    # follow from the masks alone, and then the compiler removes the model from this pass.
    def count(collections: Variables, part: tuple[Batch, PRNGKeyArray]) -> tuple[Variables, Counts]:
        terms, collections = _forward(state, trainable, collections, *part)
        return collections, _counts(terms)

    counts = sum_over_devices(add_up(lax.scan(count, state.collections, scanned)[1]))

    # MultiSteps lives only inside the step, so a NaN cannot reach the next update, and no partial sum is ever saved.
    accumulator = optax.MultiSteps(optax.identity(), size, use_grad_mean=False)

    def add(carry: tuple, part: tuple[Batch, PRNGKeyArray]) -> tuple[tuple, Terms]:
        _, sums, collections = carry
        gradients, (terms, collections) = _gradients(state, trainable, collections, *part, counts)
        return (*accumulator.update(gradients, sums), collections), terms

    start = optax.tree.zeros_like(trainable), accumulator.init(trainable), state.collections
    (gradients, _, collections), terms = lax.scan(add, start, scanned)
    return gradients, add_up(terms), collections


def _counts(terms: Terms) -> Counts:
    return {name: jnp.asarray(term.count, jnp.float32) for name, term in terms.items()}
