"""Validation metrics as costs, where lower is always better."""

import dataclasses
import math
from collections.abc import Mapping

from jtrain.core.recipe import Recipe
from jtrain.errors import InputError

Metrics = Mapping[str, float | None]

SUSPECT = "skipped_in_a_row"
"""Among a checkpoint's metrics, this marks weights whose last steps were not finite."""


@dataclasses.dataclass(frozen=True)
class Criterion:
    metric: str
    sign: int

    @classmethod
    def named_by(cls, recipe: Recipe, section: str) -> "Criterion":
        """Return the criterion that a section of the config names in its `metric` key."""
        metric = recipe.config[section].metric
        directions = {"loss": "min", **recipe.metrics}
        direction = directions.get(metric) or directions.get(metric.partition("/")[2])
        if direction is None:
            raise InputError(f"{section}.metric is {metric!r}, but must be one of {', '.join(directions)}.")
        return cls(metric, 1 if direction == "min" else -1)

    def cost(self, metrics: Metrics) -> float:
        """A metric that is missing or not finite costs infinity, so that it can never win."""
        value = metrics.get(self.metric)
        return self.sign * value if value is not None and math.isfinite(value) else math.inf

    def rank(self, metrics_by_step: Mapping[int, Metrics]) -> list[int]:
        """Order steps from the best. Of equal cost, sound weights come before suspect ones, and then the latest."""
        keys = {step: (self.cost(metrics), SUSPECT in metrics, -step) for step, metrics in metrics_by_step.items()}
        return sorted(keys, key=keys.__getitem__)
