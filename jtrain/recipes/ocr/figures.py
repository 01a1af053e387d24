"""Lines beside their labels, for the report and the preview."""

import os
from collections.abc import Mapping

import numpy as np
from PIL import Image
from rapidfuzz.distance import Levenshtein

from jtrain.data.source import Example
from jtrain.data.vocabulary import Vocabulary
from jtrain.recipes.ocr.data import LineSource
from jtrain.recipes.ocr.reading import Reading
from jtrain.runs.pictures import Gallery, Picture

_LINES_IN_A_GALLERY = 12
_PADDING_COLOUR = (170, 185, 205)


def draw_results(source: LineSource, readings: Mapping[int, Reading]) -> list[Gallery]:
    edits = {index: Levenshtein.distance(source.texts[index], reading.text) for index, reading in readings.items()}

    def draw(index: int) -> Picture:
        row, reading = source.rows[index], readings[index]
        captions = {
            "Label, then prediction": f"{source.texts[index]}\n{reading.text}" + " [truncated]" * reading.truncated,
            "Edits": str(edits[index]),
            "Confidence": f"{reading.confidence:.2f}",
            "Image": os.path.basename(source.lines.names[row]),
        }
        return Picture(source.geometry.resize(source.lines.image(row)), captions)

    samples = list(readings)[:: max(len(readings) // _LINES_IN_A_GALLERY, 1)][:_LINES_IN_A_GALLERY]
    worst = sorted(filter(edits.get, edits), key=lambda index: -edits[index])[:_LINES_IN_A_GALLERY]
    return [Gallery("Sample lines", list(map(draw, samples))), Gallery("Worst lines", list(map(draw, worst)))]


def draw_example(example: Example, vocabulary: Vocabulary) -> Picture:
    """Show the padding in a colour of its own, since the model sees none of it."""
    pixels = np.broadcast_to(example["image"], (*example["image"].shape[:2], 3)).copy()
    pixels[:, example["width"] :] = _PADDING_COLOUR
    return Picture(Image.fromarray(pixels), {"Label": vocabulary.decode(example["targets"].tolist())})
