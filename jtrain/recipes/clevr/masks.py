"""The pixels that a referring expression means: from scenes with run-length masks, or from the original's HDF5."""

import abc
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
from jaxtyping import Bool, Int, Shaped
from PIL import Image

from jtrain.data import text
from jtrain.data.handles import Reopens, open_hdf5
from jtrain.errors import InputError
from jtrain.recipes.clevr import programs, symbolic
from jtrain.recipes.clevr.questions import ABSENT, MOST_OBJECTS, Questions, as_bits

Region = Bool[np.ndarray, "h w"]

_HIDDEN_FROM = 0.2
"""An object is partly hidden once a nearer one covers this share of its box."""


class Masks(abc.ABC):
    @abc.abstractmethod
    def read(self, questions: Questions, row: int) -> Region: ...


class LabelMasks(Masks):
    """From a picture of each scene whose pixels are their objects' indices, or -1."""

    def __init__(self, labels: Int[np.ndarray, "n h w"]) -> None:
        self._labels = labels

    def read(self, questions: Questions, row: int) -> Region:
        is_meant = [*(questions.targets[row] >> np.arange(MOST_OBJECTS) & 1), 0]
        return np.array(is_meant, bool)[self._labels[questions.images[row]]]


class StoredMasks(Masks, Reopens):
    handle = "_masks"

    def __init__(self, questions: Questions, size: Sequence[int]) -> None:
        self._file, self._size = questions.origin, size
        with open_hdf5(self._file) as opened:
            masks = opened.get("answers")
            if not (isinstance(masks, h5py.Dataset) and masks.ndim == 3 and len(masks) > questions.numbers.max()):
                raise InputError(f"{self._file} needs a data set `answers`, with a mask for each expression.")

    @functools.cached_property
    def _masks(self) -> h5py.Dataset:
        return open_hdf5(self._file)["answers"]

    def read(self, questions: Questions, row: int) -> Region:
        return resize(self._masks[questions.numbers[row]], self._size) >= 0.5


class SceneMasks(Masks):
    """An expression means what its program's last node states or, failing that, what the program gives."""

    def __init__(self, questions: Questions, file: str, drawn_at: Sequence[int], size: Sequence[int]) -> None:
        self._drawn_at, self._size = drawn_at, size
        self._runs: dict[int, list[Int[np.ndarray, " runs"]]] = {}
        self._targets: dict[int, int] = {}
        scenes = _read_scenes(file)
        for row, (number, image) in enumerate(zip(questions.numbers.tolist(), questions.images.tolist(), strict=True)):
            place = f"{questions.origin}, expression {number}"
            scene, name = scenes.get(image), questions.image_names.get(image)
            if not scene or (name and scene.get("image_filename", name) != name):
                raise InputError(f"{place}: {file} has no scene of {name or image}. They do not belong together.")
            try:
                if image not in self._runs:
                    self._runs[image] = _read_runs(scene, drawn_at)
                target = int(questions.targets[row])
                if target == ABSENT and "functions" not in questions.tokens:
                    raise InputError(f"{place} has no program, so it has no true mask. Use `jtrain predict` on it.")
                if target == ABSENT:
                    target = self._execute(questions.tokens["functions"].row(row), scene)
            except symbolic.IllPosedError:
                raise InputError(f"{place}: its program has no clear result in its scene.") from None
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise InputError(f"{file}, the scene of image {image}: {cause}.") from None
            if target >> len(self._runs[image]):
                raise InputError(f"{place} means an object that its scene in {file} lacks.")
            self._targets[number] = target

    def _execute(self, tokens: list[str], scene: dict[str, Any]) -> int:
        if "visibility" not in scene and any(token.startswith("filter_visible") for token in tokens):
            masks = [decode(runs, self._drawn_at) for runs in self._runs[scene["image_index"]]]
            boxes = [scene["obj_bbox"][str(index + 1)] for index in range(len(masks))]
            scene["visibility"] = visibility(masks, boxes, [thing["pixel_coords"][2] for thing in scene["objects"]])
        return as_bits(symbolic.execute(programs.parse(tokens), scene))

    def read(self, questions: Questions, row: int) -> Region:
        target, region = self._targets[questions.numbers[row]], np.zeros(self._drawn_at, bool)
        for index, runs in enumerate(self._runs[questions.images[row]]):
            if target >> index & 1:
                region |= decode(runs, self._drawn_at)
        return resize(region, self._size) >= 0.5


def usual_scenes(expressions_file: str) -> str | None:
    """Look beside the expressions, and where CLEVR-Ref+'s archive has its scenes."""
    folder, name = os.path.split(os.path.abspath(expressions_file))
    places = [os.path.join(parent, name.replace("refexps", "scenes")) for parent in (folder, f"{folder}/../scenes")]
    return next(filter(os.path.isfile, places), None) if "refexps" in name else None


def _read_scenes(file: str) -> dict[int, dict[str, Any]]:
    content = text.read_json(file)
    try:
        return {scene["image_index"]: scene for scene in content["scenes"]}
    except (KeyError, TypeError):
        raise InputError(f'{file} must hold {{"scenes": [{{"image_index": ..., "obj_mask": ...}}, ...]}}.') from None


def _read_runs(scene: Mapping[str, Any], size: Sequence[int]) -> list[Int[np.ndarray, " runs"]]:
    found = [[*map(int, scene["obj_mask"][str(index + 1)].split(","))] for index in range(len(scene["objects"]))]
    for runs in found:
        if min(runs) < 0 or sum(runs) != size[0] * size[1]:
            raise ValueError(f"a mask has {sum(runs):,} pixels, but data.scene_size is {list(size)}")
    return [np.array(runs, np.int32) for runs in found]


def decode(runs: Int[np.ndarray, " runs"], size: Sequence[int]) -> Region:
    """Runs go along the rows, and the first is of zeros."""
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size)


def resize(values: Shaped[np.ndarray, "h w"], size: Sequence[int]) -> Shaped[np.ndarray, "height width"]:
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize((size[1], size[0]), Image.Resampling.BILINEAR))


def visibility(masks: Sequence[Region], boxes: Iterable[Sequence[int]], depths: Sequence[float]) -> list[str] | None:
    """Follow CLEVR-Ref+'s rule, which gives no verdict if a cover is slight, or if nothing is hidden."""
    covers = [
        [mask[y : y + h, x : x + w].sum() / (w * h) for mask, other in zip(masks, depths, strict=True) if other < depth]
        for (x, y, w, h), depth in zip(boxes, depths, strict=True)
    ]
    if any(0 < cover < _HIDDEN_FROM for own in covers for cover in own) or not any(map(any, covers)):
        return None
    return ["partially visible" if any(own) else "fully visible" for own in covers]
