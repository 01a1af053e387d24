"""Objects on the unit square, with the sentences that describe them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jtrain.recipes.layout.grid import FIRST_CLASS


class Layout(NamedTuple):
    classes: Int[np.ndarray, " n"]
    boxes: Float[np.ndarray, "n 4"]

    def select(self, rows: np.ndarray) -> "Layout":
        return Layout(self.classes[rows], self.boxes[rows])

    def front_to_back(self) -> "Layout":
        """Put the objects in the order in which the model places them: lowest bottom edge first."""
        x, y, _, height = self.boxes.T
        return self.select(np.lexsort((self.classes, x, -(y + 0.5 * height))))

    def names(self, categories: Sequence[str]) -> list[str]:
        return [categories[index - FIRST_CLASS] for index in self.classes]


class Relation(NamedTuple):
    """All objects of the class `first` lie before all of `second` along an axis: 0 for x, 1 for y."""

    first: int
    second: int
    axis: int

    def holds(self, layout: Layout) -> bool:
        first, second = (layout.boxes[layout.classes == index, self.axis] for index in (self.first, self.second))
        return bool(len(first) and len(second) and first.max() < second.min())


@dataclasses.dataclass(frozen=True, slots=True)
class Scene:
    image_id: int
    width: float
    height: float
    captions: Sequence[str]
    layout: Layout
    relation: Relation | None = None
    """What the captions state, which only the built-in scenes know."""
