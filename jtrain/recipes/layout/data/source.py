"""Turns scenes into padded examples: a caption's token ids, and a row and a box for each decoding step."""

import zlib

import numpy as np
from jaxtyping import Int

from jtrain.data.pipeline.buckets import choose_boundaries
from jtrain.data.source import Example
from jtrain.data.splits import Split, SplitSource
from jtrain.recipes.layout.config import LayoutConfig
from jtrain.recipes.layout.data.dataset import SceneDataset
from jtrain.recipes.layout.data.grid import END, Grid
from jtrain.recipes.layout.data.tokenization import Tokenizer


class SceneSource(SplitSource[SceneDataset]):
    """In training, a scene is one example, with a random one of its captions. In evaluation, each caption is one.

    Attributes:
        items: For each example, its scene and the index of its caption.
    """

    def __init__(self, split: Split[SceneDataset], tokenizer: Tokenizer, grid: Grid, settings: LayoutConfig) -> None:
        super().__init__(split)
        config = settings.data
        self._has_inventory = bool(settings.model.inventory)
        self._tokenizer, self._grid, self._max_objects = tokenizer, grid, config.max_objects
        scenes, is_training = self.dataset.select(self.rows), split.name == "train"
        self.items = [(scene, n) for scene in scenes for n in range(1 if is_training else len(scene.captions))]
        steps = np.minimum([len(scene.layout.classes) for scene, _ in self.items], config.max_objects) + 1
        boundaries = choose_boundaries(steps, config.buckets if is_training else 1, 1)
        self._padded_steps = boundaries[np.searchsorted(boundaries, steps)]

    def __len__(self) -> int:
        return len(self.items)

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        scene, number = self.items[index]
        caption = scene.captions[number if rng is None else rng.integers(len(scene.captions))]
        layout = scene.layout
        if self._has_inventory:
            # An inventory places the classes in any order, and mostly the first of each before any second one.
            ties = np.arange(len(layout.classes)) if rng is None else rng.random(len(layout.classes))
            layout = layout.select(np.lexsort((ties, layout.numbers())))
        classes, true_boxes = layout.select(slice(self._max_objects))
        shape, count = (self._padded_steps[index], 4), len(classes)
        rows, boxes = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        rows[:count, 0], rows[:count, 1:], rows[count, 0] = classes, self._grid.quantise(true_boxes), END
        boxes[:count] = true_boxes
        return text_example(self._tokenizer(caption).ids, self._tokenizer.max_tokens) | {"rows": rows, "boxes": boxes}

    def buckets(self) -> Int[np.ndarray, " n"]:
        return self._padded_steps


def text_example(ids: list[int], length: int) -> Example:
    """Pad a sentence's ids to `length`.

    `draw` is folded into the sampling key, so that a sample depends on the sentence and not on its place in a batch.
    """
    tokens = np.array(ids, np.int32)
    return {
        "tokens": np.pad(tokens, (0, length - len(ids))),
        "length": np.array(len(ids), np.int32),
        "draw": np.array(zlib.crc32(tokens.tobytes()), np.uint32),
    }
