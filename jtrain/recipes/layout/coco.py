"""COCO's captions and instances files."""

import collections
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jtrain.data import text
from jtrain.data.problems import Problem, report_problems
from jtrain.errors import InputError
from jtrain.recipes.layout.grid import FIRST_CLASS
from jtrain.recipes.layout.scenes import Layout, Scene
from jtrain.recipes.layout.sentences import sentence_fault

logger = logging.getLogger(__name__)

Entry = dict[str, Any]

_MOST_OBJECTS = 1000


class CocoFiles:
    """A pair of files, or one that holds both kinds of annotation. `key` is the config key that names the second."""

    def __init__(self, captions: str, instances: str | None, key: str) -> None:
        self._read = functools.cache(_read_file)
        if instances is None and not self._has(captions, "caption"):
            captions, instances = _sibling(captions, "instances", "captions", key), captions
        elif instances is None:
            has_boxes = self._has(captions, "bbox")
            instances = captions if has_boxes else _sibling(captions, "captions", "instances", key)
        self._captions, self._instances = captions, instances
        for file, field in ((captions, "caption"), (instances, "bbox")):
            if not self._has(file, field):
                raise InputError(f"{file}: none of its annotations has a {field}. Are the two files swapped?")

    @functools.cached_property
    def categories(self) -> dict[str, str]:
        """The names by id, in the file's order."""
        names: dict[str, str] = {}
        for place, entry in self._entries(self._instances, "categories"):
            if "id" not in entry or not isinstance(entry.get("name"), str) or not entry["name"].strip():
                raise InputError(f"{place} needs an id and a name.")
            name = text.normalise(" ".join(entry["name"].split()))
            if names.setdefault(_key(entry["id"]), name) != name:
                raise InputError(f"{place} has the id of an earlier category.")
        return names

    def scenes(self, categories: Sequence[str], min_area: float, skip_bad_rows: bool) -> list[Scene]:
        """Return the images that have a caption and a large enough box. Classes are numbered by `categories`."""
        problems: list[Problem] = []
        sizes = self._image_sizes(problems)
        captions, objects = self._read_captions(sizes, problems), self._read_objects(categories, sizes, problems)
        report_problems(problems, skip_bad_rows)
        scenes = []
        for position, (image, size) in enumerate(sizes.items()):
            if size and captions[image] and objects[image]:
                table = np.array(objects[image])
                layout = Layout(table[:, 0].astype(np.int32), to_unit_square(table[:, 1:], *size))
                layout = layout.select(layout.boxes[:, 2] * layout.boxes[:, 3] > min_area).front_to_back()
                if len(layout.classes) > _MOST_OBJECTS:
                    raise InputError(f"{self._instances}: image {image} has more than {_MOST_OBJECTS:,} objects.")
                if len(layout.classes):
                    scenes.append(Scene(int(image) if image.isdecimal() else position, *size, captions[image], layout))
        lack = f"a caption, or a box above data.min_area ({min_area:g} of the square)"
        if not scenes:
            raise InputError(f"{self._instances}: every image lacks {lack}.")
        if len(scenes) < len(sizes):
            logger.info("Left out %d of %d images, which lack %s.", len(sizes) - len(scenes), len(sizes), lack)
        return scenes

    def _image_sizes(self, problems: list[Problem]) -> dict[str, tuple[float, float] | None]:
        """Either file may give an image's size."""
        sizes: dict[str, tuple[float, float] | None] = {}
        places = {}
        for file in dict.fromkeys((self._instances, self._captions)):
            for place, entry in self._entries(file, "images"):
                size, image = _numbers([entry.get("width"), entry.get("height")], 2), _key(entry.get("id"))
                sound = (size[0], size[1]) if size and min(size) >= 1 else None
                sizes[image], places[image] = sizes.get(image) or sound, place
        cause = "the image needs a width and a height, as numbers of pixels"
        problems += [Problem(places[image], 0, cause) for image, size in sizes.items() if not size]
        return sizes

    def _read_captions(self, sizes: dict[str, Any], problems: list[Problem]) -> dict[str, list[str]]:
        captions = collections.defaultdict(list)
        for place, entry in self._entries(self._captions, "annotations"):
            if "caption" not in entry and "bbox" in entry:
                continue
            if (image := _key(entry.get("image_id"))) not in sizes:
                problems.append(Problem(place, 0, f"its image_id, {image}, is not among the images"))
            elif fault := sentence_fault(entry.get("caption")):
                problems.append(Problem(place, 0, f"its caption {fault}"))
            else:
                captions[image].append(text.normalise(" ".join(entry["caption"].split())))
        return captions

    def _read_objects(
        self, categories: Sequence[str], sizes: dict[str, Any], problems: list[Problem]
    ) -> dict[str, list[list[float]]]:
        classes = {name: index for index, name in enumerate(categories, FIRST_CLASS)}
        objects = collections.defaultdict(list)
        for place, entry in self._entries(self._instances, "annotations"):
            if entry.get("iscrowd") in (1, "1") or ("bbox" not in entry and "caption" in entry):
                continue
            image, box = _key(entry.get("image_id")), _numbers(entry.get("bbox"), 4)
            name, cause = self.categories.get(_key(entry.get("category_id"))), None
            if image not in sizes:
                cause = f"its image_id, {image}, is not among the images"
            elif name is None:
                cause = f"its category_id, {entry.get('category_id')}, is not among the categories"
            elif name not in classes:
                cause = f"the model has no category {name!r}"
            elif not box or min(box[2:]) < 0:
                cause = "its bbox must be four numbers: left, top, width and height, in pixels"
            elif sizes[image] and (box[0] > sizes[image][0] or box[1] > sizes[image][1]):
                cause = f"its bbox, {box}, begins outside the image"
            elif min(box[2:]) > 0:
                objects[image].append([classes[name], *box])
            if cause:
                problems.append(Problem(place, 0, cause))
        return objects

    def _has(self, file: str, field: str) -> bool:
        return any(field in entry for _, entry in self._entries(file, "annotations"))

    def _entries(self, file: str, section: str) -> Iterator[tuple[str, Entry]]:
        for index, entry in enumerate(self._read(file).get(section, [])):
            if not isinstance(entry, dict):
                raise InputError(f"{file}: {section}[{index}] is not a JSON object.")
            yield f"{file}: {section}[{index}]", entry


def to_unit_square(boxes: Float[np.ndarray, "n 4"], width: float, height: float) -> Float[np.ndarray, "n 4"]:
    """Take COCO's boxes, in an image that sits at the bottom left of the square."""
    last = np.array([width, height]) - 1
    first = boxes[:, :2].clip(0, last)
    second = np.minimum(last, first + np.maximum(0, boxes[:, 2:] - 1))
    side = max(width, height)
    pixels = np.concatenate([(first + second) / 2 + [0, side - height], second - first + 1], 1)
    return pixels.astype(np.float32) / np.float32(side)


def _read_file(file: str) -> dict[str, Any]:
    def without_outline(entry: Entry) -> Entry:
        entry.pop("segmentation", None)  # Most of a file's size.
        return entry

    content = text.read_json(file, without_outline)
    if not isinstance(content, dict) or not isinstance(content.get("annotations"), list):
        raise InputError(f"{file} is not in COCO's format: it has no list of annotations.")
    for section in ("images", "categories"):
        if not isinstance(content.get(section, []), list):
            raise InputError(f"{file} is not in COCO's format: its {section} are not a list.")
    return content


def _sibling(file: str, word: str, other: str, key: str) -> str:
    folder, name = os.path.split(file)
    plain = os.path.join(folder, name.replace(word, other)).removesuffix(".gz")
    if found := [path for path in (plain, f"{plain}.gz") if word in name and os.path.isfile(path)]:
        return found[0]
    raise InputError(
        f"{file} has no {other}, and no file of them is beside it. Name the captions and, in {key}, the instances."
    )


def _key(identifier: Any) -> str:
    """Some tools write ids as text, or as 7.0."""
    return str(int(identifier) if isinstance(identifier, float) and identifier.is_integer() else identifier).strip()


def _numbers(values: Any, count: int) -> list[float] | None:
    """Some tools write these as text."""
    try:
        numbers = [float(value) for value in values] if isinstance(values, list) else []
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if len(numbers) == count and all(abs(number) < 1e9 for number in numbers) else None
