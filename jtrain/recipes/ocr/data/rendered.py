"""Synthetic lines, rendered from the user's own text (`data.corpus`) in their own fonts (`data.fonts`)."""

import functools
import itertools
import logging
import random
import textwrap
import unicodedata
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, features

from jtrain.data.formats.text import read_lines
from jtrain.data.splits import Split
from jtrain.data.vocabulary import Vocabulary, describe_characters
from jtrain.errors import InputError
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.dataset import ConcatenatedLines, LineDataset, SyntheticLines, clean_label
from jtrain.recipes.ocr.data.demo import compose_texts, validation_size
from jtrain.recipes.ocr.data.fonts import Font, open_fonts

logger = logging.getLogger(__name__)

_FONT_SIZES = (22, 28, 36)
_DEFAULT_LINES = 20_000


class _Style(NamedTuple):
    """How a line is drawn. Stored fingerprints include its `repr`, so its name and fields must not change."""

    font: Font
    size: int
    margins: tuple[int, int, int, int]
    """The blank pixels to the left, top, right and bottom of the ink."""
    ink: int
    paper: int


Drawable = dict[str, Sequence[Font]]
"""Texts, each with the fonts that have all of its characters."""


class Renderer:
    """Renders the lines that a config asks for: in place of `data.train`, or in addition to it."""

    def __init__(self, data: OcrDataConfig, vocabulary: Vocabulary | None) -> None:
        self._data, self._vocabulary = data, vocabulary

    def render_split(self, name: str) -> LineDataset:
        """Return the `train` or `valid` lines of a config that has no `data.train`."""
        return RenderedLines(*self._texts_by_split[name], name, self._data)

    def mix_into(self, real: Split[LineDataset]) -> Split[LineDataset]:
        """Append rendered lines to the real training lines. Without `data.corpus`, they repeat the real labels."""
        count = self._data.rendered_lines or len(real)
        logger.info("%s rendered lines are mixed with the real ones.", f"{count:,}")
        lines = RenderedLines(self._choose_texts(count, real), count, "train", self._data)
        rows = np.concatenate([real.rows, len(real.dataset) + np.arange(count)])
        return Split("train", ConcatenatedLines(real.dataset, lines), rows)

    @functools.cached_property
    def _texts_by_split(self) -> dict[str, tuple[Drawable, int]]:
        """Each split's texts, and how many lines to render from them. They share no text unless there is only one."""
        count = self._data.rendered_lines or _DEFAULT_LINES
        drawable = self._choose_texts(count)
        if self._data.valid:
            return {"train": (drawable, count)}
        valid_count = validation_size(count)
        ranked = sorted(drawable, key=lambda text: zlib.crc32(text.encode()))
        held_count = min(max(round(self._data.valid_share * len(ranked)), 1), valid_count)
        held = {text: drawable[text] for text in ranked[:held_count]}
        kept = {text: fonts for text, fonts in drawable.items() if text not in held}
        return {"train": (kept or held, count), "valid": (held, valid_count)}

    def _choose_texts(self, count: int, real: Split[LineDataset] | None = None) -> Drawable:
        data = self._data
        if data.corpus:
            origin, paragraphs = data.corpus, read_lines(data.corpus)
        elif real:
            origin, paragraphs = real.dataset.origin, real.dataset.labels(real.rows)
        else:
            origin, paragraphs = "the demo's text", compose_texts("train", count, random.Random(0))
        texts = cut_into_lines(paragraphs, data.rendered_length, count)
        return _find_drawable(texts, open_fonts(data.fonts), self._vocabulary, origin)


def cut_into_lines(paragraphs: Sequence[str], max_length: int, count: int) -> list[str]:
    """Cut random paragraphs into distinct texts of varying length, stopping once there are `count` or more."""
    rng, pieces = random.Random(0), dict[str, None]()
    for paragraph in rng.sample(paragraphs, len(paragraphs)):
        words = " ".join(clean_label(paragraph.replace("\N{SOFT HYPHEN}", "")).split())
        # Wrapping one segment at a time lets the width vary within a paragraph.
        for segment in _wrap(words, 5 * max_length):
            width = max_length if len(segment) <= max_length else rng.randint((max_length + 2) // 3, max_length)
            pieces |= dict.fromkeys(piece for piece in _wrap(segment, width) if piece.strip("\u200c\u200d "))
        if len(pieces) >= count:
            break
    return rng.sample(list(pieces), len(pieces))


def _wrap(text: str, width: int) -> list[str]:
    """Wrap text. In a script without spaces, a break may fall anywhere except between a letter and its marks."""
    pieces = textwrap.wrap(text, width)
    for index in range(len(pieces) - 1, 0, -1):
        marks = "".join(itertools.takewhile(_is_mark, pieces[index]))
        pieces[index - 1], pieces[index] = pieces[index - 1] + marks, pieces[index][len(marks) :].lstrip()
    return list(filter(None, pieces))


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def _find_drawable(texts: Sequence[str], fonts: Sequence[Font], vocabulary: Vocabulary | None, origin: str) -> Drawable:
    """Find the fonts for each text. Warn of, and leave out, the texts with a character that cannot be used."""
    characters = set(itertools.chain(*texts))
    unknown = set(vocabulary.missing_from(characters) if vocabulary else ())
    gaps = {font: font.lacks(characters) | unknown for font in fonts}
    drawable: Drawable = {text: able for text in texts if (able := [f for f in fonts if gaps[f].isdisjoint(text)])}
    lost = sorted(characters - set(itertools.chain(*drawable)) & set.union(*gaps.values()))
    causes = {
        "data.vocabulary lacks": sorted(unknown),
        "the fonts lack": [character for character in lost if character not in unknown],
    }
    cause = ", and ".join(f"{what} {describe_characters(which)}" for what, which in causes.items() if which)
    cause = cause or "no one font has all of their characters"
    if not drawable:
        raise InputError(f"No line of {origin} can be drawn: {cause if texts else 'it has no text'}.")
    if len(drawable) < len(texts):
        left_out = len(texts) - len(drawable)
        logger.warning("%d of %d texts from %s are not drawn, since %s.", left_out, len(texts), origin, cause)
    if not features.check("raqm") and any(map(_needs_shaping, characters)):
        logger.warning(
            "This text needs shaping, and will be drawn wrongly. Install FriBiDi, which Pillow needs for it."
        )
    return drawable


def _needs_shaping(character: str) -> bool:
    return unicodedata.bidirectional(character) in ("R", "AL") or _is_mark(character)


class RenderedLines(SyntheticLines):
    """`count` lines that cycle through the texts, each in a random font and style. They do not depend on the seed."""

    def __init__(self, drawable: Drawable, count: int, split: str, data: OcrDataConfig) -> None:
        rng = random.Random(split)
        texts = list(itertools.islice(itertools.cycle(drawable), count))
        styles, sizes = zip(*(_choose_style(text, drawable[text], rng) for text in texts), strict=True)
        origin = "rendered lines" if split == "train" else "rendered lines (easier than real ones)"
        super().__init__(origin, texts, styles, sizes, data)

    def draw(self, row: int) -> Image.Image:
        text, style = self.texts[row], self._styles[row]
        face = style.font.face(style.size)
        left, top, right, bottom = map(int, face.getbbox(text, anchor="ls"))
        before, above, after, below = style.margins
        line = Image.new("L", (right - left + before + after, bottom - top + above + below), style.paper)
        ImageDraw.Draw(line).text((before - left, above - top), text, style.ink, face, anchor="ls")
        # Kerning and ligatures make the true size differ a little from the estimate that chose the line's bucket.
        return line.resize(self._drawn_sizes[row], Image.Resampling.BILINEAR)


def _choose_style(text: str, fonts: Sequence[Font], rng: random.Random) -> tuple[_Style, tuple[int, int]]:
    font, size = rng.choice(fonts), rng.choice(_FONT_SIZES)
    advance, top, bottom = font.measure(text)
    # Half of the lines are cropped tightly, and the others keep the font's full height.
    room = (max(top + 0.8, 0), max(0.2 - bottom, 0)) if rng.random() < 0.5 or bottom - top < 0.4 else (0, 0)
    left, right = (1 + round(size * 0.5 * rng.random() ** 2) for _ in range(2))
    above, below = (1 + round(size * (minimum + 0.3 * rng.random() ** 2)) for minimum in room)
    style = _Style(font, size, (left, above, right, below), rng.randint(0, 100), rng.randint(170, 255))
    return style, (round(advance * size) + left + right, round((bottom - top) * size) + above + below)
