"""The pure functions that are compiled. They read nothing but their arguments."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int, PRNGKeyArray

from jtrain.core import contract
from jtrain.core.optimizers import Params
from jtrain.core.recipe import Batch, Recipe, Step, Variables
from jtrain.core.state import TrainState, Watch
from jtrain.core.terms import Terms
from jtrain.nn.collectives import device_index, sum_over_devices

Counts = dict[str, Float[Array, ""]]


class StepReport(NamedTuple):
    terms: Terms
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]
    skipped: Int[Array, ""]
    skipped_in_a_row: Int[Array, ""]


def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, StepReport]:
    """Make one optimiser update. `batch` holds the rows of all its micro-batches.

    If any gradient or loss is not finite, the weights, optimiser and statistics all stay as they were.
    """
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(state.seed), state.step), device_index())
    trainable = state.optimizer.trainable(state.params)
    if state.optimizer.accumulate == 1:
        gradients, (terms, collections) = _gradients(state, trainable, state.collections, batch, key, None)
    else:
        gradients, terms, collections = _accumulate(state, trainable, batch, key)
    gradients, terms = sum_over_devices((gradients, terms))

    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(norm + sum(term.total for term in terms.values() if term.weight))
    changes, opt_state = state.tx.update(gradients, state.opt_state, trainable)
    moved = optax.apply_updates(trainable, optax.tree.scale(state.rate_scale, changes))
    trainable, opt_state, collections = optax.tree.where(
        finite, (moved, opt_state, collections), (trainable, state.opt_state, state.collections)
    )
    rate = state.optimizer.schedule(state.updates) * state.rate_scale
    state = state.replace(
        step=state.step + 1,
        params=state.optimizer.merge(state.params, trainable),
        opt_state=opt_state,
        collections=collections,
        updates=state.updates + finite,
        skipped=state.skipped + ~finite,
        skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
    )
    return state, StepReport(terms, norm, rate, state.skipped, state.skipped_in_a_row)


def eval_step(variables: Variables, batch: Batch, *, recipe: Recipe) -> tuple[Terms, dict[str, Array]]:
    """Return a batch's terms and the model's answers. It takes a state's `variables`, which is all an export has."""
    terms, _ = _checked_loss(recipe, variables, batch, Step(training=False, key=jax.random.key(0)))
    return terms, infer_step(variables, batch, recipe=recipe)


def infer_step(variables: Variables, batch: Batch, *, recipe: Recipe) -> dict[str, Array]:
    contract.check_answers(recipe, answers := recipe.infer(variables, batch), batch)
    return answers


def after_eval(state: TrainState, costs: dict[str, Float[Array, ""]]) -> TrainState:
    """Apply the metrics that `plateau` and `early_stopping` watch, each signed so that lower is better."""
    config = state.recipe.config
    if "plateau" in costs:
        watch = state.plateau.observe(costs["plateau"], config.plateau.threshold)
        cut = watch.bad_evaluations > config.plateau.patience
        lowered = jnp.maximum(state.rate_scale * config.plateau.factor, config.plateau.min_scale)
        watch = Watch(watch.best, jnp.where(cut, 0, watch.bad_evaluations))
        state = state.replace(plateau=watch, rate_scale=jnp.where(cut, lowered, state.rate_scale))
    if "early_stopping" in costs:
        watch = state.early_stopping.observe(costs["early_stopping"], config.early_stopping.threshold)
        state = state.replace(early_stopping=watch)
    return state


def refresh_step(state: TrainState, batch: Batch) -> TrainState:
    return state.replace(collections=state.collections | state.recipe.refresh(state.variables, batch))


def reset_optimizer(state: TrainState) -> TrainState:
    opt_state = state.tx.init(state.optimizer.trainable(state.params))
    return state.replace(opt_state=opt_state, updates=jnp.int32(0), rate_scale=jnp.float32(1), plateau=Watch.fresh())


def _forward(
    state: TrainState, trainable: Params, collections: Variables, batch: Batch, key: PRNGKeyArray
) -> tuple[Terms, Variables]:
    variables = {"params": state.optimizer.merge(state.params, trainable), **collections}
    progress = (state.updates + 1) / max(state.optimizer.steps, 1)
    step = Step(training=True, key=key, number=state.step, progress=progress)
    terms, changed = _checked_loss(state.recipe, variables, batch, step)
    return terms, collections | changed


def _checked_loss(recipe: Recipe, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
    contract.check_loss(recipe, result := recipe.loss(variables, batch, step), variables, step.training)
    return result


def _gradients(
    state: TrainState,
    trainable: Params,
    collections: Variables,
    batch: Batch,
    key: PRNGKeyArray,
    counts: Counts | None,
) -> tuple[Params, tuple[Terms, Variables]]:
    """Differentiate this micro-batch's share of the loss. `counts` are the whole update's, if it has others."""

    def share_of_loss(trainable: Params) -> tuple[Float[Array, ""], tuple[Terms, Variables]]:
        terms, changed = _forward(state, trainable, collections, batch, key)
        divisors = lax.stop_gradient(sum_over_devices(counts or _counts(terms)))
        shares = [
            term.weight * term.total / (1 if term.summed else jnp.where(divisors[name] > 0, divisors[name], 1))
            for name, term in terms.items()
            if term.weight
        ]
        return jnp.sum(jnp.array(shares)), (terms, changed)

    return jax.grad(share_of_loss, has_aux=True)(trainable)


def _accumulate(
    state: TrainState, trainable: Params, batch: Batch, key: PRNGKeyArray
) -> tuple[Params, Terms, Variables]:
    size = state.optimizer.accumulate
    # Rows are dealt out in turn, so that each stays on its device and padding is spread evenly.
    micro_batches = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]).swapaxes(0, 1), batch)
    window = micro_batches, jax.random.split(key, size)
    add_up: Callable = functools.partial(jax.tree.map, lambda x: x.sum(0))

    # Each term has its own divisor, so they must be known before any gradient is added. Counts nearly always
    # follow from the masks alone, and then the compiler removes the model from this pass.
    def count(collections: Variables, part: tuple[Batch, PRNGKeyArray]) -> tuple[Variables, Counts]:
        terms, collections = _forward(state, trainable, collections, *part)
        return collections, _counts(terms)

    counts = add_up(lax.scan(count, state.collections, window)[1])

    # MultiSteps lives only inside the step: a NaN cannot reach the next window, and no checkpoint holds half of one.
    summer = optax.MultiSteps(optax.identity(), size, use_grad_mean=False)

    def add(carry: tuple, part: tuple[Batch, PRNGKeyArray]) -> tuple[tuple, Terms]:
        _, sums, collections = carry
        gradients, (terms, collections) = _gradients(state, trainable, collections, *part, counts)
        return (*summer.update(gradients, sums), collections), terms

    start = optax.tree.zeros_like(trainable), summer.init(trainable), state.collections
    (gradients, _, collections), terms = lax.scan(add, start, window)
    return gradients, add_up(terms), collections


def _counts(terms: Terms) -> Counts:
    return {name: jnp.asarray(term.count, jnp.float32) for name, term in terms.items()}
