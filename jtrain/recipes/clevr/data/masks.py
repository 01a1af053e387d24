"""The true masks of referring expressions, from scenes with run-length masks or from the original's HDF5.

Each kind has `read(row)`, for a row of the data set, and a `digest` for the fingerprint.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped
from PIL import Image

from jtrain.data import cache
from jtrain.data.dataset import digests
from jtrain.data.formats import text
from jtrain.data.splits import Split
from jtrain.errors import InputError
from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.data import images, questions, symbolic
from jtrain.recipes.clevr.data.dataset import ABSENT, QuestionDataset

Mask = Bool[np.ndarray, "h w"]
Runs = Int[np.ndarray, " runs"]

_OCCLUSION_THRESHOLD = 0.2
"""An object is partly hidden once a nearer one covers this share of its box."""


class LabelMasks:
    """The demo's masks, from an image of each scene in which a pixel holds its object's index, or -1."""

    digest = 0

    def __init__(self, dataset: QuestionDataset, labels: Int[np.ndarray, "n h w"]) -> None:
        self._dataset, self._labels = dataset, labels

    def read(self, row: int) -> Mask:
        is_target = [*(self._dataset.targets[row] >> np.arange(questions.MAX_OBJECTS) & 1), 0]
        return np.array(is_target, bool)[self._labels[self._dataset.images[row]]]


class StoredMasks(images.Hdf5Array):
    """The `answers` of the original's HDF5 file."""

    def __init__(self, split: Split[QuestionDataset], size: Sequence[int]) -> None:
        super().__init__(split.dataset.origin, "answers", "expressions", "height", "width")
        if len(self.array) <= split.rows[-1]:
            raise InputError(f"{self._file} needs a mask in `answers` for each expression.")
        self._size, self.digest = (
            size,
            cache.digest(self.digests(split.rows.tolist(), split.dataset.workers, split.dataset.cache_gb)),
        )

    def read(self, row: int) -> Mask:
        return resize(self.array[row], self._size) >= 0.5


class SceneMasks:
    """Unions of the objects' run-length masks in a file of scenes.

    An expression refers to the objects that its program's last node lists. Without that list, the program is executed.
    """

    def __init__(
        self, split: Split[QuestionDataset], file: str, scene_size: Sequence[int], size: Sequence[int]
    ) -> None:
        self._scene_size, self._size, dataset = scene_size, size, split.dataset
        self._images, self._targets = dataset.images, dataset.targets.copy()
        self._runs: dict[int, list[Runs]] = {}
        try:
            scenes = {scene["image_index"]: scene for scene in text.read_json(file)["scenes"]}
        except (KeyError, TypeError):
            raise InputError(f'{file} must hold {{"scenes": [{{"image_index": ..., "obj_mask": ...}}]}}.') from None
        for row in split.rows.tolist():
            place, image = dataset.place(row), int(dataset.images[row])
            scene, name = scenes.get(image), dataset.image_names.get(image)
            if not scene or (name and scene.get("image_filename", name) != name):
                raise InputError(f"{place}: {file} has no scene of {name or image}. They do not belong together.")
            try:
                if image not in self._runs:
                    self._runs[image] = _read_runs(scene, scene_size)
                if self._targets[row] == ABSENT:
                    if "functions" not in dataset.tokens:
                        raise InputError(f"{place} has no program, so it has no true mask. Use `jtrain predict` on it.")
                    self._targets[row] = self._execute(dataset.tokens["functions"].row(row), scene)
            except symbolic.IllPosedError:
                raise InputError(f"{place}: its program has no clear result in its scene.") from None
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise InputError(f"{file}, the scene of image {image}: {cause}.") from None
            if self._targets[row] >> len(self._runs[image]):
                raise InputError(f"{place} refers to an object that its scene in {file} lacks.")
        self.digest = cache.digest(digests([self._targets[split.rows], *itertools.chain(*self._runs.values())]))

    def _execute(self, tokens: list[str], scene: dict[str, Any]) -> int:
        if "visibility" not in scene and any(token.startswith("filter_visible") for token in tokens):
            masks = [decode(runs, self._scene_size) for runs in self._runs[scene["image_index"]]]
            boxes = [scene["obj_bbox"][str(index + 1)] for index in range(len(masks))]
            scene["visibility"] = visibility(masks, boxes, [thing["pixel_coords"][2] for thing in scene["objects"]])
        return questions.to_bitmask(symbolic.execute(programs.parse(tokens), scene))

    def read(self, row: int) -> Mask:
        mask = np.zeros(self._scene_size, bool)
        for index, runs in enumerate(self._runs[self._images[row]]):
            if self._targets[row] >> index & 1:
                mask |= decode(runs, self._scene_size)
        return resize(mask, self._size) >= 0.5


Masks = LabelMasks | StoredMasks | SceneMasks


def _read_runs(scene: Mapping[str, Any], size: Sequence[int]) -> list[Runs]:
    found = [[*map(int, scene["obj_mask"][str(index + 1)].split(","))] for index in range(len(scene["objects"]))]
    for runs in found:
        if min(runs) < 0 or sum(runs) != size[0] * size[1]:
            raise ValueError(f"a mask has {sum(runs):,} pixels, but data.scene_size is {list(size)}")
    return [np.array(runs, np.int32) for runs in found]


def decode(runs: Runs, size: Sequence[int]) -> Mask:
    """Decode a run-length mask. Runs go along the rows, and the first is of zeros."""
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size)


def resize(values: Shaped[np.ndarray, "h w"], size: Sequence[int]) -> Shaped[np.ndarray, "height width"]:
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def visibility(masks: Sequence[Mask], boxes: Iterable[Sequence[int]], depths: Sequence[float]) -> list[str] | None:
    """Say which objects are partly hidden, as CLEVR-Ref+ does. Return None if none is, or if any barely is."""
    covers = [
        [mask[y : y + h, x : x + w].sum() / (w * h) for mask, other in zip(masks, depths, strict=True) if other < depth]
        for (x, y, w, h), depth in zip(boxes, depths, strict=True)
    ]
    if any(0 < cover < _OCCLUSION_THRESHOLD for own in covers for cover in own) or not any(map(any, covers)):
        return None
    return ["partially visible" if any(own) else "fully visible" for own in covers]
