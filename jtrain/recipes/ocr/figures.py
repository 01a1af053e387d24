"""Lines beside their labels, for the report and the preview."""

import dataclasses
import itertools
import os
from collections.abc import Mapping

import numpy as np
from PIL import Image

from jtrain.data.source import Example
from jtrain.data.vocabulary import Vocabulary
from jtrain.recipes.ocr import metrics
from jtrain.recipes.ocr.data import LineSource
from jtrain.recipes.ocr.reading import Reading
from jtrain.runs.pictures import PADDING_COLOUR, Gallery, Picture, spread

_LINES_IN_A_GALLERY = 12


def draw_results(source: LineSource, readings: Mapping[int, Reading]) -> list[Gallery]:
    verdicts = {index: metrics.judge(source.texts[index], reading) for index, reading in readings.items()}

    def draw(index: int, first: Mapping[str, str] | None = None) -> Picture:
        row, reading = source.rows[index], readings[index]
        texts = {"Label": source.texts[index], "Read": reading.text + " [truncated]" * reading.truncated}
        captions = dict(first or {"Edits": str(verdicts[index].edits), "Confidence": f"{reading.confidence:.2f}"})
        line = dataclasses.replace(source.geometry, mirror=False).resize(source.lines.image(row))
        return Picture(line, captions | {"Image": os.path.basename(source.lines.names[row])}, texts)

    def draw_confusion(confusion: tuple[tuple[str, str], list[int]]) -> Picture:
        (wanted, read), indices = confusion
        clearest = min(indices, key=lambda index: (verdicts[index].edits, len(source.texts[index])))
        return draw(clearest, {"Label has": _visible(wanted), "Read as": _visible(read), "Times": str(len(indices))})

    wrong = [index for index, verdict in verdicts.items() if verdict.edits]
    suspects = [index for index in wrong if verdicts[index].suspect_label]
    confusions = metrics.find_confusions({index: (source.texts[index], readings[index].text) for index in wrong})
    galleries = {
        "Sample lines": map(draw, spread(list(readings), _LINES_IN_A_GALLERY)),
        "Worst lines": map(draw, sorted(wrong, key=lambda index: -verdicts[index].edits)),
        "Commonest confusions": map(draw_confusion, confusions.items()),
        "Labels that are probably wrong": map(
            draw, sorted(suspects, key=lambda index: -metrics.least_confidence(readings[index]))
        ),
    }
    return [Gallery(title, list(itertools.islice(lines, _LINES_IN_A_GALLERY))) for title, lines in galleries.items()]


def _visible(character: str) -> str:
    return {"": "(nothing)", " ": "(space)"}.get(character, character if character.isprintable() else ascii(character))


def draw_example(example: Example, vocabulary: Vocabulary) -> Picture:
    """Show the padding in a colour of its own, since the model sees none of it."""
    pixels = np.broadcast_to(example["image"], (*example["image"].shape[:2], 3)).copy()
    pixels[:, example["width"] :] = PADDING_COLOUR
    return Picture(Image.fromarray(pixels), {"Label": vocabulary.decode(example["targets"].tolist())})
