"""Scenes as examples: a sentence's tokens, and a row and a box for each step."""

import hashlib
import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jtrain.data.buckets import choose_boundaries
from jtrain.data.source import Example, Source
from jtrain.recipes.layout.grid import END, Grid
from jtrain.recipes.layout.scenes import Scene
from jtrain.recipes.layout.sentences import Reader


class SceneSource(Source):
    """In training a scene is one example, with any of its captions. In validation each caption is one."""

    def __init__(
        self, scenes: Sequence[Scene], reader: Reader, grid: Grid, max_objects: int, buckets: int, each_caption: bool
    ) -> None:
        self._scenes, self._reader, self._grid, self._max_objects = scenes, reader, grid, max_objects
        self._pairs = [
            (scene, number) for scene in scenes for number in range(len(scene.captions) if each_caption else 1)
        ]
        steps = np.array([min(len(scene.layout.classes), max_objects) + 1 for scene, _ in self._pairs])
        boundaries = choose_boundaries(steps, buckets, 1)
        self._padded_steps = boundaries[np.searchsorted(boundaries, steps)]

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> tuple[Scene, int]:
        """Return an example's scene, and the number of its caption."""
        return self._pairs[index]

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        scene, number = self._pairs[index]
        caption = scene.captions[number if rng is None else int(rng.integers(len(scene.captions)))]
        classes, true_boxes = (part[: self._max_objects] for part in scene.layout)
        steps, count = self._padded_steps[index], len(classes)
        rows, boxes = np.zeros((steps, 4), np.int32), np.zeros((steps, 4), np.float32)
        rows[:count, 0], rows[:count, 1:], rows[count, 0] = classes, self._grid.quantise(true_boxes), END
        boxes[:count] = true_boxes
        return sentence_example(self._reader(caption).ids, self._reader.most) | {"rows": rows, "boxes": boxes}

    def buckets(self) -> Int[np.ndarray, " n"]:
        return self._padded_steps

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for scene in self._scenes:
            digest.update(repr(scene.captions).encode() + b"".join(part.tobytes() for part in scene.layout))
        return f"{len(self._scenes)} scenes, {digest.hexdigest()[:12]}"


def sentence_example(ids: Sequence[int], length: int) -> Example:
    """`draw` keys a sampled layout to its sentence, so that it does not depend on its place in a batch."""
    tokens = np.array(ids, np.int32)
    return {
        "tokens": np.pad(tokens, (0, length - len(ids))),
        "length": np.array(len(ids), np.int32),
        "draw": np.array(zlib.crc32(tokens.tobytes()), np.uint32),
    }
