"""Losses and metrics as sums with their counts, divided only once."""

import math
from collections.abc import Mapping
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float


@flax.struct.dataclass
class Term:
    """A sum and the number of things summed. The loss is the sum of `weight * total / count` over all terms.

    The core adds up totals and counts over devices and micro-batches, and divides once. So padding and the device
    count do not change the result. A term of weight 0 is a metric: it is logged and not trained on.

    Example:
        >>> float(jtrain.Term.of(np.float32([1, 3, 9]), np.array([True, True, False])).mean)
        2.0
    """

    total: Float[Array, ""]
    count: Float[Array, ""] | float
    weight: float = flax.struct.field(pytree_node=False, default=1.0)
    summed: bool = flax.struct.field(pytree_node=False, default=False)
    """Train on the total instead of the mean. The mean is still what is logged."""

    @property
    def mean(self) -> Float[Array, ""]:
        return self.total / self.count

    @classmethod
    def of(
        cls, values: Float[Array, "*shape"], mask: Bool[Array, "*shape"], weight: float = 1.0, summed: bool = False
    ) -> "Term":
        """Sum and count the `values` where `mask` is true. The two must have the same shape."""
        if jnp.shape(values) != jnp.shape(mask):
            # Broadcasting would give a wrong total or a wrong count, and no error.
            raise ValueError(f"Term.of got values of {list(jnp.shape(values))} and a mask of {list(jnp.shape(mask))}.")
        return cls(jnp.where(mask, values, 0).sum(dtype=jnp.float32), mask.sum(dtype=jnp.float32), weight, summed)


Terms = dict[str, Term]
"""The terms of a loss, by name."""


class MetricAccumulator:
    """Adds up the terms of many steps on the host, in double precision."""

    def __init__(self, sums: Mapping[str, Any] | None = None) -> None:
        self.sums = dict(sums or {})

    def add(self, terms: Terms) -> None:
        for name, term in terms.items():
            self._add(name, float(term.total), float(term.count), term.weight)

    def add_steps(self, terms: Terms, chosen: Bool[np.ndarray, " steps"]) -> None:
        """Add the chosen entries of terms that have one for each step. They go in singly, to round as `add` does."""
        for name, term in terms.items():
            totals = np.asarray(term.total)[chosen]
            counts = np.broadcast_to(term.count, chosen.shape)[chosen]
            for total, count in zip(totals.tolist(), counts.tolist(), strict=True):
                self._add(name, total, count, term.weight)

    def _add(self, name: str, total: float, count: float, weight: float) -> None:
        earlier_total, earlier_count, _ = self.sums.get(name, (0.0, 0.0, 0.0))
        self.sums[name] = (earlier_total + total, earlier_count + count, weight)

    def means(self, with_loss_parts: bool = True) -> dict[str, float]:
        """Return `loss` and each term's mean, which is NaN for a term that counted nothing."""
        parts = [weight * total / count for total, count, weight in self.sums.values() if weight and count]
        means = {
            name: total / count if count else math.nan
            for name, (total, count, weight) in self.sums.items()
            if name != "loss" and (with_loss_parts or not weight)
        }
        return {"loss": math.fsum(parts) if self.sums and all(map(math.isfinite, parts)) else math.nan} | means
