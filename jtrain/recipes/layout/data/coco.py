"""Reads scenes from COCO's captions and instances files."""

import collections
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float

from jtrain.data.bad_rows import BadRow
from jtrain.data.formats import text
from jtrain.errors import BadInputError, InputError
from jtrain.recipes.layout.data.dataset import Layout, Scene, SceneDataset
from jtrain.recipes.layout.data.grid import FIRST_CLASS
from jtrain.recipes.layout.data.tokenization import check_sentence

logger = logging.getLogger(__name__)

Entry = dict[str, Any]

_MAX_OBJECTS = 1000


class CocoReader:
    """Reads a captions file and an instances file, or one file with both kinds of annotation.

    Without `instances`, `path` may be either file, and the other is looked for beside it. `key` is the config key
    that can name the instances file, for error messages.

    Attributes:
        categories: The category names by id, in the file's order.
    """

    def __init__(self, path: str, instances: str | None, key: str) -> None:
        self._read, captions = functools.cache(_read_file), path
        if instances is None and not self._has(path, "caption"):
            captions, instances = _find_sibling(path, "instances", "captions", key), path
        elif instances is None:
            instances = path if self._has(path, "bbox") else _find_sibling(path, "captions", "instances", key)
        self._captions, self._instances = captions, instances
        for file, field in ((captions, "caption"), (instances, "bbox")):
            if not self._has(file, field):
                raise InputError(f"{file}: none of its annotations has a {field}. Are the two files swapped?")
        self.categories: dict[str, str] = {}
        for place, entry in self._entries(instances, "categories"):
            if "id" not in entry or not isinstance(name := entry.get("name"), str) or not (name := _clean(name)):
                raise InputError(f"{place} needs an id and a name.")
            if self.categories.setdefault(_id(entry, "id"), name) != name:
                raise InputError(f"{place} has the id of an earlier category.")

    def read(self, categories: list[str], min_area: float) -> SceneDataset:
        """Return the images that have a caption and a large enough box, with classes numbered as in `categories`."""
        sizes, bad_rows = self._image_sizes()
        classes = {name: index for index, name in enumerate(categories, FIRST_CLASS)}
        captions, objects = collections.defaultdict(list), collections.defaultdict(list)
        for file, field, other in ((self._captions, "caption", "bbox"), (self._instances, "bbox", "caption")):
            for place, entry in self._entries(file, "annotations"):
                if (field not in entry and other in entry) or (field == "bbox" and entry.get("iscrowd") in (1, "1")):
                    continue
                try:
                    if (image := _id(entry, "image_id")) not in sizes:
                        raise BadInputError(f"its image_id, {image}, is not among the images")
                    if field == "caption":
                        captions[image].append(_clean(check_sentence(entry.get(field), "its caption")))
                    elif min((row := self._parse_object(entry, classes, sizes[image]))[3:]) > 0:
                        objects[image].append(row)
                except BadInputError as error:
                    bad_rows.append(BadRow(place, 0, str(error)))

        scenes = []
        for position, (image, size) in enumerate(sizes.items()):
            if size and captions[image] and objects[image]:
                table = np.array(objects[image])
                layout = Layout(table[:, 0].astype(np.int32), _to_unit_square(table[:, 1:], size))
                layout = layout.select(layout.boxes[:, 2:].prod(1) > min_area).front_to_back()
                if len(layout.classes) > _MAX_OBJECTS:
                    raise InputError(f"{self._instances}: image {image} has more than {_MAX_OBJECTS:,} objects.")
                if len(layout.classes):
                    scenes.append(Scene(int(image) if image.isdecimal() else position, size, captions[image], layout))
        needed = f"a caption, or a box above data.min_area ({min_area:g} of the square)"
        if not scenes and not bad_rows:
            raise InputError(f"{self._instances}: every image lacks {needed}.")
        if left_out := len(sizes) - len(scenes):
            logger.info("Left out %d of %d images, which lack %s.", left_out, len(sizes), needed)
        return SceneDataset(self._captions, scenes, categories, bad_rows)

    def _image_sizes(self) -> tuple[dict[str, list[float]], list[BadRow]]:
        """Return each image's width and height, from either file. An image with neither gets [], and is a bad row."""
        sizes: dict[str, list[float]] = {}
        places = {}
        for file in (self._instances, self._captions):
            for place, entry in self._entries(file, "images"):
                size, image = _numbers([entry.get("width"), entry.get("height")], 2), _id(entry, "id")
                sizes[image], places[image] = sizes.get(image) or (size if size and min(size) >= 1 else []), place
        cause = "the image needs a width and a height, as numbers of pixels"
        return sizes, [BadRow(places[image], 0, cause) for image, size in sizes.items() if not size]

    def _parse_object(self, entry: Entry, classes: dict[str, int], image_size: list[float]) -> list[float]:
        """Return an annotation's class id, followed by its bbox."""
        name, box = self.categories.get(_id(entry, "category_id")), _numbers(entry.get("bbox"), 4)
        if name is None:
            raise BadInputError(f"its category_id, {entry.get('category_id')}, is not among the categories")
        if name not in classes:
            raise BadInputError(f"the model has no category {name!r}")
        if not box or min(box[2:]) < 0:
            raise BadInputError("its bbox must be four numbers: left, top, width and height, in pixels")
        if image_size and (box[0] > image_size[0] or box[1] > image_size[1]):
            raise BadInputError(f"its bbox, {box}, begins outside the image")
        return [classes[name], *box]

    def _has(self, file: str, field: str) -> bool:
        return any(field in entry for _, entry in self._entries(file, "annotations"))

    def _entries(self, file: str, section: str) -> Iterator[tuple[str, Entry]]:
        """Yield each entry of a section with its place, such as `captions.json: images[3]`."""
        if not isinstance(entries := self._read(file).get(section, []), list):
            raise InputError(f"{file} is not in COCO's format: its {section} are not a list.")
        for index, entry in enumerate(entries):
            if not isinstance(entry, dict):
                raise InputError(f"{file}: {section}[{index}] is not a JSON object.")
            yield f"{file}: {section}[{index}]", entry


def _to_unit_square(boxes: Float[np.ndarray, "n 4"], size: list[float]) -> Float[np.ndarray, "n 4"]:
    """Convert COCO's pixel boxes, with the image placed at the bottom left of the square."""
    last, side = np.array(size) - 1, max(size)
    top_left = boxes[:, :2].clip(0, last)
    bottom_right = np.minimum(last, top_left + np.maximum(0, boxes[:, 2:] - 1))
    pixels = np.hstack([(top_left + bottom_right) / 2 + [0, side - size[1]], bottom_right - top_left + 1])
    return pixels.astype(np.float32) / np.float32(side)


def _read_file(file: str) -> Entry:
    def drop_segmentation(entry: Entry) -> Entry:
        entry.pop("segmentation", None)  # It is most of a file's size, and is never used.
        return entry

    content = text.read_json(file, drop_segmentation)
    if not isinstance(content, dict) or not isinstance(content.get("annotations"), list):
        raise InputError(f"{file} is not in COCO's format: it has no list of annotations.")
    return content


def _find_sibling(file: str, word: str, other: str, key: str) -> str:
    """Find the file in the same folder whose name has `other` in place of `word`, gzipped or not."""
    folder, name = os.path.split(file)
    plain = os.path.join(folder, name.replace(word, other)).removesuffix(".gz")
    for path in (plain, f"{plain}.gz"):
        if word in name and os.path.isfile(path):
            return path
    remedy = f"Name the captions file, and put the instances file in data.{key}."
    raise InputError(f"{file} has no {other}, and no {other} file is beside it. {remedy}")


def _clean(written: str) -> str:
    return text.normalise(" ".join(written.split()))


def _id(entry: Entry, field: str) -> str:
    """Return an id as text, since some tools write 7 as "7" or as 7.0."""
    value = entry.get(field)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _numbers(values: Any, count: int) -> list[float]:
    """Parse `count` numbers, which some tools write as text. Return [] if that fails."""
    try:
        numbers = [*map(float, values)] if isinstance(values, list) else []
    except (TypeError, ValueError, OverflowError):
        return []
    return numbers if len(numbers) == count and all(abs(number) < 1e9 for number in numbers) else []
