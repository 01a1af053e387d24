"""All that changes in training."""

from typing import Any

import flax.struct
import jax.numpy as jnp
from flax.training import train_state
from jax import Array
from jaxtyping import Float, Int, UInt32

from jtrain.core.optimizers import Optimizer
from jtrain.core.recipe import Recipe, Variables


@flax.struct.dataclass
class Watch:
    """A validation metric's best value, negated if higher is better, and the evaluations since."""

    best: Float[Array, ""]
    bad_evaluations: Int[Array, ""]

    @classmethod
    def fresh(cls) -> "Watch":
        return cls(jnp.float32(jnp.inf), jnp.int32(0))

    def observe(self, value: Float[Array, ""], threshold: float) -> "Watch":
        """Count `value` as better only if it beats the best by that share of it. NaN is never better."""
        margin = jnp.where(jnp.isfinite(self.best), threshold * jnp.abs(self.best), 0)
        better = value < self.best - margin
        return Watch(jnp.where(better, value, self.best), jnp.where(better, 0, self.bad_evaluations + 1))


class TrainState(train_state.TrainState):
    """`step` counts batches taken, and so addresses the data and the random keys."""

    collections: dict[str, Any]
    """The variables other than `params`."""
    seed: UInt32[Array, ""]
    updates: Int[Array, ""]
    """Updates made since the optimiser was last reset: the schedules' clock."""
    skipped: Int[Array, ""]
    skipped_in_a_row: Int[Array, ""]
    rate_scale: Float[Array, ""]
    plateau: Watch
    early_stopping: Watch
    recipe: Recipe = flax.struct.field(pytree_node=False)
    optimizer: Optimizer = flax.struct.field(pytree_node=False)

    @property
    def variables(self) -> Variables:
        return {"params": self.params, **self.collections}


def create_state(variables: Variables, seed: UInt32[Array, ""], *, recipe: Recipe, optimizer: Optimizer) -> TrainState:
    zero = jnp.int32(0)
    return TrainState(
        step=zero,
        apply_fn=recipe.model.apply,
        params=variables["params"],
        tx=optimizer.tx,
        opt_state=optimizer.tx.init(optimizer.trainable(variables["params"])),
        collections={name: collection for name, collection in variables.items() if name != "params"},
        seed=seed,
        updates=zero,
        skipped=zero,
        skipped_in_a_row=zero,
        rate_scale=jnp.float32(1),
        plateau=Watch.fresh(),
        early_stopping=Watch.fresh(),
        recipe=recipe,
        optimizer=optimizer,
    )
