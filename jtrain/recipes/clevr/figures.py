"""Pictures for the report and for `predict`: images with their masks, letters and program trees."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from jtrain.contract.recipe import Outputs
from jtrain.data.source import Example
from jtrain.recipes.clevr import evaluate, programs
from jtrain.recipes.clevr.data.letters import ALPHABET
from jtrain.recipes.clevr.data.masks import Mask
from jtrain.recipes.clevr.data.source import QuestionSource
from jtrain.recipes.clevr.data.tokens import Vocabularies, decode_ids
from jtrain.reporting.pictures import Gallery, Picture, caption_font

_MAX_PICTURES, _THUMBNAIL_SIDE = 6, 80
_IMAGE_HEIGHT, _COLUMN, _ROW, _GAP = 192, 150, 24, 4


def draw_results(source: QuestionSource, outputs: Outputs) -> list[Gallery]:
    """Draw a few right and a few wrong results."""
    right, wrong = list[Picture](), list[Picture]()
    # Shuffled, because consecutive questions are about the same image.
    for index in np.random.default_rng(0).permutation(list(outputs)).tolist():
        row = evaluate.result_row(source, index, outputs[index])
        if len(gallery := right if row["correct"] else wrong) == _MAX_PICTURES:
            continue
        captions, example, masks = {"Question": row["question"]}, source.example(index, None), []
        if "iou" in row:
            masks = [np.unpackbits(outputs[index]["thumbnail"], -1, downsample(example["region"]).shape[1]) > 0]
            captions = {"Expression": row["question"], "IoU": f"{row['iou']:.2f} (the truth is on the right)"}
        if "answer" in row:
            captions |= {"Answer": f"{row['answer']} ({row['confidence']:.0%})", "Truth": row["label"]}
        program, true_program = row.get("program"), row.get("true_program")
        below = {"True program": true_program} if program and true_program and program != true_program else {}
        tokens = None if program is None else programs.split_program(program)
        gallery.append(Picture(_compose(source.photo(index), example, tokens, *masks), captions, below))
    return [Gallery("Right", right), Gallery("Wrong", wrong)]


def draw_example(example: Example, vocabularies: Vocabularies) -> Picture:
    """Draw a training example. Features are shown by their norm."""
    image = example.get("image")
    if image is not None and image.dtype != np.uint8:
        strength = np.linalg.norm(image, axis=-1)
        image = (255 * strength / max(strength.max(), 1e-9)).astype(np.uint8)
    captions = {
        name.title(): " ".join(decode_ids(np.atleast_1d(example[name]), vocabulary))
        for name, vocabulary in (("question", vocabularies.words), ("answer", vocabularies.answers))
        if name in example
    }
    tokens = decode_ids(example["program"], vocabularies.functions) if "program" in example else None
    return Picture(_compose(None if image is None else Image.fromarray(image), example, tokens), captions)


def downsample(region: Any) -> Any:
    """Subsample the last two axes for drawing. Every validation mask is kept until the report is made."""
    stride = -(-max(region.shape[-2:]) // _THUMBNAIL_SIDE)
    return region[..., ::stride, ::stride]


def _enlarged(image: Image.Image) -> Image.Image:
    return image.convert("RGB").resize((max(image.width * _IMAGE_HEIGHT // image.height, 1), _IMAGE_HEIGHT))


def _compose(image: Image.Image | None, example: Example, tokens: list[str] | None, *predicted: Mask) -> Image.Image:
    """Put side by side any predicted mask, the image with its true mask or its letters, and the program's tree."""
    parts = [image := _enlarged(image)] if image else []
    if "region" in example:
        parts = [_enlarged(overlay_mask(image, mask)) for mask in (*predicted, example["region"])]
    elif image and "letters" in example:
        draw, font, ids = ImageDraw.Draw(image), caption_font(13), example["letters"]
        for index, (x, y) in zip(ids[ids > 0], example["places"] * image.size, strict=False):
            draw.text((x, y), ALPHABET[index - 1], "white", font, "mm", stroke_width=1, stroke_fill="black")
    if tokens is not None:
        parts.append(_draw_tree(programs.parse(tokens)))
    size = sum(part.width + _GAP for part in parts) or 1, max((part.height for part in parts), default=1)
    sheet, left = Image.new("RGB", size, "white"), 0
    for part in parts:
        sheet.paste(part, (left, 0))
        left += part.width + _GAP
    return sheet


def _draw_tree(root: programs.Tree) -> Image.Image:
    """Draw a program with its outermost function at the top, and a column for each leaf."""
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


def overlay_mask(image: Image.Image | None, region: Mask) -> Image.Image:
    """Darken all but the region and outline it, which leaves the colours of its objects as they are."""
    image = image.convert("RGB") if image else Image.new("RGB", region.shape[::-1], "silver")
    inside = Image.fromarray(region).convert("L").resize(image.size, Image.Resampling.NEAREST)
    shown = image.point(lambda level: level * 0.4)
    shown.paste("white", mask=inside.filter(ImageFilter.MaxFilter(3)))
    shown.paste(image, mask=inside)
    return shown
