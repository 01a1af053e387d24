"""Pictures of lines beside their labels, for the report and for `jtrain preview`."""

import collections
import itertools
import os
from collections.abc import Mapping

import numpy as np
from PIL import Image
from rapidfuzz.distance import Levenshtein

from jtrain.contract.recipe import Outputs
from jtrain.data.source import Example
from jtrain.recipes.ocr import evaluate
from jtrain.recipes.ocr.data.source import LineSource
from jtrain.recipes.ocr.data.tokenizer import Tokenizer
from jtrain.reporting.pictures import PADDING_COLOUR, Gallery, Picture, evenly_spaced

_GALLERY_SIZE = 12


def draw_results(source: LineSource, outputs: Outputs) -> list[Gallery]:
    """Draw a sample of the lines, the worst ones, the commonest confusions, and the suspect labels."""
    rows = dict(zip(outputs, evaluate.results(source, outputs), strict=True))

    def draw(index: int, captions: dict[str, str] | None = None) -> Picture:
        row = rows[index]
        texts = {"Label": row["label"], "Read": row["text"] + (" [truncated]" if row["truncated"] else "")}
        captions = captions or {"Edits": str(row["edits"]), "Confidence": f"{row['confidence']:.2f}"}
        line = source.preprocessor.resize(source.dataset.image(source.rows[index]))
        edits = Levenshtein.editops(row["label"], row["text"])
        marks = {
            "Label": {edit.src_pos for edit in edits if edit.tag != "insert"},
            "Read": {edit.dest_pos for edit in edits if edit.tag != "delete"},
        }
        return Picture(line, captions | {"Image": os.path.basename(row["input"])}, texts, marks)

    def draw_confusion(characters: tuple[str, str], indices: list[int]) -> Picture:
        expected, predicted = map(_visible, characters)
        clearest = min(indices, key=lambda index: (rows[index]["edits"], len(rows[index]["label"])))
        return draw(clearest, {"Label has": expected, "Read as": predicted, "Times": str(len(indices))})

    wrong = [index for index, row in rows.items() if row["edits"]]
    suspects = [index for index in wrong if rows[index]["suspect_label"]]
    suspects.sort(key=lambda index: -evaluate.min_confidence(rows[index]))
    confusions = find_confusions({index: (rows[index]["label"], rows[index]["text"]) for index in wrong})
    galleries = {
        "Sample lines": map(draw, evenly_spaced(list(rows), _GALLERY_SIZE)),
        "Worst lines": map(draw, sorted(wrong, key=lambda index: -rows[index]["edits"])),
        "Commonest confusions": itertools.starmap(draw_confusion, confusions.items()),
        "Labels to check, since the model is sure of another text": map(draw, suspects),
    }
    return [Gallery(title, list(itertools.islice(lines, _GALLERY_SIZE))) for title, lines in galleries.items()]


def find_confusions(pairs: Mapping[int, tuple[str, str]]) -> dict[tuple[str, str], list[int]]:
    """Group the edits between labels and predictions, commonest first.

    A key is the label's character and the predicted one, with "" for an insertion or a deletion. Its value has the
    line's index for each such edit.
    """
    found = collections.defaultdict(list)
    for index, (label, prediction) in pairs.items():
        for edit in Levenshtein.editops(label, prediction):
            expected = "" if edit.tag == "insert" else label[edit.src_pos]
            found[expected, "" if edit.tag == "delete" else prediction[edit.dest_pos]].append(index)
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def _visible(character: str) -> str:
    return {"": "(nothing)", " ": "(space)"}.get(character, character if character.isprintable() else ascii(character))


def draw_example(example: Example, tokenizer: Tokenizer) -> Picture:
    """Draw a training example. The padding gets a colour of its own, since the model does not see it."""
    pixels = np.broadcast_to(example["image"], (*example["image"].shape[:2], 3)).copy()
    pixels[:, example["width"] :] = PADDING_COLOUR
    return Picture(Image.fromarray(pixels), {"Label": tokenizer.decode(example["targets"].tolist())[0]})
