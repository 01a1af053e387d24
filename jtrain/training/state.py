"""The train state, which holds everything that training changes. Its field names are part of the checkpoint format."""

from typing import Any

import flax.struct
import jax.numpy as jnp
from flax.training import train_state
from jax import Array
from jaxtyping import Float, Int, UInt32

from jtrain.contract.recipe import Recipe, Variables
from jtrain.training.optimizers import Hyperparameters, Optimizer


@flax.struct.dataclass
class BestMetric:
    """A validation metric's best value so far, negated if higher is better, and how many evaluations ago that was."""

    best: Float[Array, ""]
    bad_evaluations: Int[Array, ""]

    @classmethod
    def fresh(cls) -> "BestMetric":
        return cls(jnp.float32(jnp.inf), jnp.int32(0))

    def observe(self, value: Float[Array, ""], threshold: float) -> "BestMetric":
        """Record one evaluation. It improves only if it beats the best by the share `threshold`. NaN never does."""
        margin = jnp.where(jnp.isfinite(self.best), threshold * jnp.abs(self.best), 0)
        better = value < self.best - margin
        return BestMetric(jnp.where(better, value, self.best), jnp.where(better, 0, self.bad_evaluations + 1))


class TrainState(train_state.TrainState):
    """Flax's `TrainState` with our further fields. `step` counts batches, and selects the data and the random keys."""

    collections: dict[str, Any]
    """The variables other than `params`."""
    seed: UInt32[Array, ""]
    updates: Int[Array, ""]
    """The updates applied since the optimiser was last reset. A step skipped for a NaN does not count."""
    skipped: Int[Array, ""]
    skipped_in_a_row: Int[Array, ""]
    rate_scale: Float[Array, ""]
    """The factor by which the plateau rule has lowered the learning rate so far."""
    plateau: BestMetric
    early_stopping: BestMetric
    ema: Variables | None
    """The moving average of the trainable parameters and of `batch_stats`, if `optimizer.ema_decay` is set."""
    hyperparameters: Hyperparameters
    """These come from the config, and are not saved."""
    recipe: Recipe = flax.struct.field(pytree_node=False)
    optimizer: Optimizer = flax.struct.field(pytree_node=False)

    @property
    def variables(self) -> Variables:
        return {"params": self.params, **self.collections}

    def with_variables(self, variables: Variables) -> "TrainState":
        """Replace the parameters and the other collections. Checkpoints keep them apart from the rest."""
        collections = dict(variables)
        return self.replace(params=collections.pop("params", {}), collections=collections)

    @property
    def averaged_variables(self) -> Variables:
        """The current values of the variables that `ema` averages."""
        statistics = {name: x for name, x in self.collections.items() if name == "batch_stats"}
        return {"params": self.optimizer.trainable(self.params), **statistics}

    def swap_ema(self) -> "TrainState":
        """Exchange the variables with their moving average, if there is one. A second call undoes it.

        Evaluation and checkpoints take the swapped state, so all that reads a checkpoint's weights gets the average.
        """
        if self.ema is None:
            return self
        variables = self.variables | self.ema | {"params": self.optimizer.merge(self.params, self.ema["params"])}
        return self.with_variables(variables).replace(ema=self.averaged_variables)

    def without_weights(self) -> "TrainState":
        """Return what a checkpoint saves besides the variables."""
        return self.replace(params={}, collections={}, hyperparameters=None)


def create_state(
    variables: Variables,
    seed: UInt32[Array, ""],
    hyperparameters: Hyperparameters,
    *,
    recipe: Recipe,
    optimizer: Optimizer,
) -> TrainState:
    """Return the state at step 0."""
    zero = jnp.int32(0)
    state = TrainState(
        step=zero,
        apply_fn=getattr(recipe.model, "apply", recipe.model),  # An NNX model is called directly.
        params=variables["params"],
        tx=optimizer.tx,
        opt_state=optimizer.tx.init(optimizer.trainable(variables["params"])),
        collections={name: collection for name, collection in variables.items() if name != "params"},
        seed=seed,
        updates=zero,
        skipped=zero,
        skipped_in_a_row=zero,
        rate_scale=jnp.float32(1),
        plateau=BestMetric.fresh(),
        early_stopping=BestMetric.fresh(),
        ema=None,
        hyperparameters=hyperparameters,
        recipe=recipe,
        optimizer=optimizer,
    )
    return state if optimizer.ema_decay is None else state.replace(ema=state.averaged_variables)
