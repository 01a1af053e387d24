"""The model's outputs as text, and prediction on a user's inputs."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jtrain.core.inference import infer_in_order
from jtrain.core.recipe import Infer
from jtrain.data import image_inputs, images
from jtrain.data.image_scan import Crop
from jtrain.data.source import Example
from jtrain.data.vocabulary import RESERVED, Vocabulary
from jtrain.recipes.ocr import ink
from jtrain.recipes.ocr.geometry import Geometry, as_example, prediction_width

logger = logging.getLogger(__name__)

# Enough lines to fill batches of like width, and few enough to bound memory.
_LINES_AT_A_TIME = 1000


class Reading(NamedTuple):
    text: str
    confidence: float
    """The mean of `confidences` or, for an empty text, the probability of stopping at once."""
    confidences: list[float]
    """The probability of each character of `text`."""
    truncated: bool


def read_output(output: Example, vocabulary: Vocabulary) -> Reading:
    tokens, probabilities = (output[name][: output["lengths"]] for name in ("tokens", "probabilities"))
    of_characters = probabilities[tokens >= RESERVED]
    confidence = float((of_characters if len(of_characters) else probabilities).mean())
    confidences = [round(probability, 4) for probability in of_characters.tolist()]
    return Reading(vocabulary.decode(tokens.tolist()), confidence, confidences, bool(output["truncated"]))


@dataclasses.dataclass(frozen=True)
class Reader:
    geometry: Geometry
    crop: Crop
    squeeze: bool
    vocabulary: Vocabulary

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        # Each input is shrunk as it is taken, so that a stream of large images is never held.
        prepared, warned = itertools.starmap(self._prepare, image_inputs.expand(inputs)), False
        for row, output in infer_in_order(prepared, infer, _LINES_AT_A_TIME):
            if "warning" in row and not warned:
                logger.warning("%s %s Other such inputs are marked in their rows.", row["input"], row["warning"])
                warned = True
            yield row | (
                {"error": output} if isinstance(output, str) else read_output(output, self.vocabulary)._asdict()
            )

    def _prepare(self, name: str | int, item: Any) -> tuple[dict[str, Any], Example | str]:
        row: dict[str, Any] = {"input": name}
        try:
            image = image_inputs.open_image(item)
        except images.ImageError as error:
            return row, str(error)
        if ink.looks_like_page(image):
            row["warning"] = f"looks like several lines of text. {ink.PAGE_ADVICE}"
        image = self.crop.apply(image)
        if (width := int(self.geometry.natural_widths(np.array(image.size)))) > self.geometry.max_width:
            if not self.squeeze:
                return row, self.geometry.too_wide(width)
            logger.warning("%s is squeezed: it %s.", name, self.geometry.too_wide(width))
        line = self.geometry.resize(image)
        return row, as_example(line, prediction_width(line.width))
