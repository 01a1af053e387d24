"""Layouts drawn as outlines: alone, step by step, and beside the truth."""

import colorsys
import textwrap
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from jtrain.recipes.layout.metrics import Comparison, Graph
from jtrain.recipes.layout.scenes import Layout
from jtrain.runs.pictures import caption_font

_SIDE, _GAP, _LINE = 240, 10, 17
_FRAMES_ACROSS = 4
_MOST_TITLE_LINES = 3
_LETTER_WIDTH = 7.2
_UNMATCHED, _MATCHED, _UNMATCHED_PAIR, _MATCHED_PAIR = "#2458d6", "#13853a", "#d62424", "#e0a800"
_MATCH_KEY = "Objects: green if matched, else blue. Overlapping pairs: yellow if matched, else red."

Panel = tuple[Sequence[str], Image.Image]
"""A frame under its lines of text."""


def draw_layout(
    layout: Layout, categories: Sequence[str], side: int = _SIDE, colours: Sequence[str] | None = None
) -> Image.Image:
    image = Image.new("RGB", (side, side), "white")
    pen, font = ImageDraw.Draw(image), caption_font(max(11, side // 36))
    pen.rectangle((0, 0, side - 1, side - 1), outline="#aab4c0")
    centres, halves = layout.boxes[:, :2], layout.boxes[:, 2:] / 2
    corners = (np.concatenate([centres - halves, centres + halves], 1).clip(0, 1) * (side - 1)).tolist()
    colours = colours or [*map(_class_colour, layout.classes)]
    for box, colour in zip(corners, colours, strict=True):
        pen.rectangle(box, outline=colour, width=max(2, side // 160))
    # Names go on last, so that no outline crosses one.
    for box, colour, name in zip(corners, colours, layout.names(categories), strict=True):
        corner = max(min(box[0] + 2, side - font.getlength(name) - 2), 2), min(box[1], side - font.size - 4)
        left, _, right, _ = pen.textbbox(corner, name, font)
        pen.rectangle((left - 2, corner[1], right + 2, corner[1] + font.size + 3), colour)
        pen.text(corner, name, "white", font)
    return image


def draw_steps(
    sentence: str, layout: Layout, categories: Sequence[str], titles: Sequence[Sequence[str]]
) -> Image.Image:
    """Give each step a frame, with the objects so far. `titles` may have one more, for the step that ends it."""
    frames = [draw_layout(layout.select(np.arange(len(layout.classes)) <= n), categories) for n in range(len(titles))]
    return _arrange([sentence], list(zip(titles, frames, strict=True)), _FRAMES_ACROSS)


def draw_beside(predicted: Layout, true: Layout, categories: Sequence[str]) -> Image.Image:
    panels = [([name], draw_layout(x, categories)) for name, x in (("Predicted", predicted), ("True", true))]
    return _arrange([], panels, 2)


def draw_matches(sentence: str, comparison: Comparison, categories: Sequence[str]) -> Image.Image:
    def draw(graph: Graph, objects: Sequence[int], pairs: Sequence[int]) -> Image.Image:
        colours = [_MATCHED if row in objects else _UNMATCHED for row in range(len(graph.centres))]
        image = draw_layout(graph.layout, categories, 2 * _SIDE, colours)
        pen = ImageDraw.Draw(image)
        for row, ends in enumerate((graph.centres[graph.pairs] * image.width).tolist()):
            colour = _MATCHED_PAIR if row in pairs else _UNMATCHED_PAIR
            pen.line([*map(tuple, ends)], colour, 3)
            for x, y in ends:
                pen.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
        return image

    objects, pairs = comparison.objects, comparison.pairs
    names = "unigram_f3", "unigram_coord", "bigram_f3", "scale", "ratio"
    scores = ", ".join(f"{name} {comparison.scores[name]:.2f}" for name in names)
    panels = [
        (["Predicted"], draw(comparison.predicted, objects.predicted, pairs.predicted)),
        (["True"], draw(comparison.true, objects.true, pairs.true)),
    ]
    return _arrange([sentence, scores, _MATCH_KEY], panels, 2)


def _arrange(paragraphs: Sequence[str], panels: Sequence[Panel], across: int) -> Image.Image:
    side, font = panels[0][1].width, caption_font(12)
    width = across * (side + _GAP) + _GAP
    letters = int(width / _LETTER_WIDTH)
    heading = [line for text in paragraphs for line in textwrap.wrap(text, letters, max_lines=_MOST_TITLE_LINES)]
    top, title_height = _GAP + _LINE * len(heading), _LINE * max(len(lines) for lines, _ in panels)
    pitch = title_height + side + _GAP
    sheet = Image.new("RGB", (width, top + _GAP * bool(heading) + -(-len(panels) // across) * pitch), "white")
    pen = ImageDraw.Draw(sheet)
    for row, line in enumerate(heading):
        pen.text((_GAP, _GAP + row * _LINE), line, "black", caption_font(13))
    for number, (lines, frame) in enumerate(panels):
        x, y = _GAP + number % across * (side + _GAP), top + _GAP * bool(heading) + number // across * pitch
        for row, line in enumerate(lines):
            while font.getlength(line) > side:
                line = line[:-2] + "…"
            pen.text((x, y + row * _LINE), line, "#303840", font)
        sheet.paste(frame, (x, y + title_height))
    return sheet


def _class_colour(index: int) -> str:
    """Steps of the golden ratio keep neighbouring classes apart, and a class's colour the same in every picture."""
    return "#" + bytes(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.9, 0.65)).hex()
