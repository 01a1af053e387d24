"""The model's outputs as text, and prediction on a user's inputs."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jtrain.core.recipe import Infer
from jtrain.data import images
from jtrain.data.source import Example
from jtrain.data.vocabulary import RESERVED, Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.ocr.geometry import Geometry, as_example, prediction_width

logger = logging.getLogger(__name__)

# Enough lines to fill batches of like width, and few enough to bound memory.
_LINES_AT_A_TIME = 512


class Reading(NamedTuple):
    text: str
    confidence: float
    truncated: bool


def read_output(output: Example, vocabulary: Vocabulary) -> Reading:
    """The confidence is the mean probability of the characters or, for an empty text, that of stopping at once."""
    tokens, probabilities = (output[name][: output["lengths"]] for name in ("tokens", "probabilities"))
    is_character = tokens >= RESERVED
    confidence = (probabilities[is_character] if is_character.any() else probabilities).mean()
    return Reading(vocabulary.decode(tokens.tolist()), float(confidence), bool(output["truncated"]))


def predict_lines(
    inputs: Iterable[Any], infer: Infer, geometry: Geometry, vocabulary: Vocabulary, squeeze: bool
) -> Iterator[dict[str, Any]]:
    named = _expand(inputs)
    while chunk := list(itertools.islice(named, _LINES_AT_A_TIME)):
        rows: list[dict[str, Any]] = [{"input": name} for name, _ in chunk]
        examples = []
        for row, (name, item) in zip(rows, chunk, strict=True):
            try:
                examples.append(_prepare(name, _open(item), geometry, squeeze))
            except images.ImageError as error:
                row["error"] = str(error)
        outputs = iter(infer(examples))
        yield from (row if "error" in row else row | read_output(next(outputs), vocabulary)._asdict() for row in rows)


def _expand(inputs: Iterable[Any]) -> Iterator[tuple[str | int, Any]]:
    """Name each input by its path or its position, and put each folder's images in its place."""
    for position, item in enumerate(inputs):
        if not isinstance(item, str | os.PathLike):
            yield position, item
        elif not os.path.isdir(item) or next(images.find_images(Path(item)), None) is None:
            yield os.fspath(item), item
        else:
            yield from ((str(path), path) for path in images.find_images(Path(item)))


def _open(item: Any) -> Image.Image:
    if isinstance(item, str | os.PathLike):
        if os.path.isdir(item) and os.access(item, os.R_OK):
            raise images.ImageError("is a folder with no images in it")
        return images.decode(images.read_file(item))
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or not (item.ndim == 2 or (item.ndim == 3 and item.shape[2] in (3, 4))):
            raise InputError(f"An array must be uint8 [h, w], [h, w, 3] or [h, w, 4], not {item.dtype} {item.shape}.")
        item = Image.fromarray(item)
    if not isinstance(item, Image.Image):
        raise InputError(f"An input must be a path, a Pillow image or a NumPy array, not {type(item).__name__}.")
    if not item.width * item.height:
        raise images.ImageError("has no pixels")
    return images.as_seen(item)


def _prepare(name: str | int, image: Image.Image, geometry: Geometry, squeeze: bool) -> Example:
    width = int(geometry.natural_widths(np.array(image.size)))
    if width > geometry.max_width:
        if not squeeze:
            raise images.ImageError(geometry.too_wide(width))
        logger.warning("%s is squeezed: it %s.", name, geometry.too_wide(width))
    line = geometry.resize(image)
    return as_example(line, prediction_width(line.width))
