"""Scenes, and the data set of them. A scene is a layout of objects, with the captions that describe it."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jtrain.data import cache
from jtrain.data.bad_rows import BadRow
from jtrain.data.dataset import Dataset, Digests, GroupKeys, Rows, digests
from jtrain.data.source import Example
from jtrain.recipes.layout.data.grid import FIRST_CLASS


class Layout(NamedTuple):
    """The class id and the box of each object. `grid.py` defines the format of a box."""

    classes: Int[np.ndarray, " n"]
    boxes: Float[np.ndarray, "n 4"]

    @staticmethod
    def from_steps(steps: Example) -> "Layout":
        """Take the objects from the `rows` and `boxes` of all decoding steps, up to the first reserved class."""
        classes = steps["rows"][:, 0]
        return Layout(classes, steps["boxes"]).select(np.logical_and.accumulate(classes >= FIRST_CLASS))

    def select(self, rows: np.ndarray | slice) -> "Layout":
        return Layout(self.classes[rows], self.boxes[rows])

    def front_to_back(self) -> "Layout":
        """Sort the objects into the order in which the model predicts them: lowest bottom edge first."""
        x, y, _, height = self.boxes.T
        return self.select(np.lexsort((self.classes, x, -(y + 0.5 * height))))

    def numbers(self) -> Int[np.ndarray, " n"]:
        """Return how many objects of its class come before each object."""
        return np.tril(self.classes[:, None] == self.classes, -1).sum(1)

    def corners(self) -> Float[np.ndarray, "n 4"]:
        """Return each box's left, top, right and bottom, clipped to the square."""
        centres, sizes = np.hsplit(self.boxes, 2)
        return np.hstack([centres - sizes / 2, centres + sizes / 2]).clip(0, 1)

    def names(self, categories: list[str]) -> list[str]:
        return [categories[index - FIRST_CLASS] for index in self.classes]


class Relation(NamedTuple):
    """States that every object of class `first` lies before every one of `second` along `axis` (0 is x, 1 is y)."""

    first: int
    second: int
    axis: int

    def holds(self, layout: Layout) -> bool:
        first, second = (layout.boxes[layout.classes == index, self.axis] for index in (self.first, self.second))
        return bool(len(first) and len(second) and first.max() < second.min())


@dataclasses.dataclass(frozen=True, slots=True)
class Scene:
    """The annotations of one image. Its pixels are never read."""

    image_id: int
    size: list[float]
    """The width and the height in pixels."""
    captions: list[str]
    layout: Layout
    relation: Relation | None = None
    """The spatial relation that the captions state. Only demo scenes have one."""

    def __bytes__(self) -> bytes:
        """Serialise all that the model reads. Stored fingerprints depend on these exact bytes."""
        return repr(self.captions).encode() + b"".join(part.tobytes() for part in self.layout)


@dataclasses.dataclass
class SceneDataset(Dataset):
    """Scenes whose class ids number `categories`, starting at `FIRST_CLASS`. Whole images are held out, by their id."""

    noun = "scenes"

    origin: str
    scenes: list[Scene]
    categories: list[str]
    bad_rows: Sequence[BadRow] = ()

    def __len__(self) -> int:
        return len(self.scenes)

    def select(self, rows: Rows) -> list[Scene]:
        return [self.scenes[row] for row in rows]

    def place(self, row: int) -> str:
        return f"{self.origin}: image {self.scenes[row].image_id}"

    def input_digests(self, rows: Rows) -> Digests:
        """Digest the boxes with the captions, since different images may well have the same caption."""
        return digests(map(bytes, self.select(rows)))

    def label_digest(self, rows: Rows) -> int:
        return 0  # The boxes are in `input_digests`.

    def group_keys(self, rows: Rows) -> GroupKeys:
        return np.array([zlib.crc32(str(scene.image_id).encode()) for scene in self.select(rows)])

    def subjects(self, rows: Rows) -> list[str]:
        """Identify an image by its id and its boxes, since many tools number the images of every file from 1."""
        return [f"image {x.image_id} (box digest {cache.digest(x.layout.boxes):x})" for x in self.select(rows)]
