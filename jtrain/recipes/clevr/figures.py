"""Images with their questions, program trees and answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jtrain.data.source import Example
from jtrain.recipes.clevr import metrics, overlays, programs
from jtrain.recipes.clevr.data import QuestionSource
from jtrain.recipes.clevr.model import Vocabularies
from jtrain.recipes.clevr.tokens import spell
from jtrain.runs.pictures import Gallery, Picture, caption_font

_SHOWN, _SKETCH_SIDE = 6, 80
_PHOTO_HEIGHT, _COLUMN, _ROW, _GAP = 192, 150, 24, 4


def draw_results(source: QuestionSource, outputs: Mapping[int, Example], vocabularies: Vocabularies) -> list[Gallery]:
    pictures: dict[bool, list[Picture]] = {True: [], False: []}
    # Neighbours are about the same image.
    for index in np.random.default_rng(0).permutation(list(outputs)).tolist():
        row = metrics.judge(source.questions, index, outputs[index], vocabularies)
        if len(own := pictures[row["correct"]]) < _SHOWN:
            photo = source.store.photo(int(source.questions.images[index])) if source.store else None
            captions, example = {"Question": row["question"]}, source.example(index, None)
            photos = _marked(photo, example)
            if "iou" in row:
                shape = shrink(example["region"]).shape
                found = np.unpackbits(outputs[index]["sketch"], count=shape[0] * shape[1]).reshape(shape) > 0
                photos.insert(0, overlays.show_region(_enlarged(photo) if photo else None, found))
                captions = {"Expression": row["question"], "IoU": f"{row['iou']:.2f} (the truth is on the right)"}
            if "answer" in row:
                captions |= {"Answer": f"{row['answer']} ({row['confidence']:.0%})", "Truth": row["label"]}
            program, true_program = row.get("program"), row.get("true_program")
            below = {"True program": true_program} if program and true_program and program != true_program else {}
            own.append(
                Picture(_compose(photos, None if program is None else programs.read_program(program)), captions, below)
            )
    return [Gallery("Right", pictures[True]), Gallery("Wrong", pictures[False])]


def draw_example(example: Example, vocabularies: Vocabularies) -> Picture:
    image = example.get("image")
    if image is not None and image.dtype != np.uint8:
        strength = np.linalg.norm(image, axis=-1)
        image = (255 * strength / max(strength.max(), 1e-9)).astype(np.uint8)
    captions = {
        name.title(): " ".join(spell(np.atleast_1d(example[name]), vocabulary))
        for name, vocabulary in (("question", vocabularies.words), ("answer", vocabularies.answers))
        if name in example
    }
    tokens = spell(example["program"], vocabularies.functions) if "program" in example else None
    return Picture(_compose(_marked(None if image is None else Image.fromarray(image), example), tokens), captions)


def shrink(region: Any) -> Any:
    """Keep enough of the last two axes to draw. Every validation example's mask is held until the report is made."""
    stride = -(-max(region.shape[-2:]) // _SKETCH_SIDE)
    return region[..., ::stride, ::stride]


def _enlarged(photo: Image.Image) -> Image.Image:
    return photo.resize((max(photo.width * _PHOTO_HEIGHT // photo.height, 1), _PHOTO_HEIGHT))


def _marked(photo: Image.Image | None, example: Example) -> list[Image.Image]:
    photo = _enlarged(photo) if photo else None
    if "region" in example:
        return [overlays.show_region(photo, example["region"])]
    if photo and "letters" in example:
        return [overlays.show_letters(photo, example["letters"], example["places"])]
    return [photo] if photo else []


def _compose(photos: Sequence[Image.Image], tokens: Sequence[str] | None) -> Image.Image:
    parts = [*map(_enlarged, photos), *([] if tokens is None else [_draw_tree(programs.parse(tokens))])]
    size = sum(part.width + _GAP for part in parts) or 1, max((part.height for part in parts), default=1)
    sheet, left = Image.new("RGB", size, "white"), 0
    for part in parts:
        sheet.paste(part, (left, 0))
        left += part.width + _GAP
    return sheet


def _draw_tree(root: programs.Tree) -> Image.Image:
    """The outermost function is at the top, and each leaf has a column."""
    nodes: list[tuple[str, float, int, list[float]]] = []

    font = caption_font(11)
    column = max(_COLUMN, *(int(font.getlength(token)) + 12 for token in root.prefix()))

    def place(tree: programs.Tree, depth: int) -> float:
        below = [place(branch, depth + 1) for branch in tree.inputs]
        x = sum(below) / len(below) if below else (sum(not node[3] for node in nodes) + 0.5) * column
        nodes.append((tree.token, x, depth * _ROW + _ROW // 2, below))
        return x

    place(root, 0)
    size = int(max(node[1] for node in nodes)) + column // 2, max(node[2] for node in nodes) + _ROW // 2
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    for token, x, y, below in nodes:
        for other in below:
            draw.line((x, y + 8, other, y + _ROW - 8), "#5a6b80")
        half = font.getlength(token) / 2 + 4
        draw.rounded_rectangle((x - half, y - 8, x + half, y + 8), 4, "#e4ecf6")
        draw.text((x, y), token, "#10305a", font, anchor="mm")
    return image
