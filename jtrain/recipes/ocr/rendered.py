"""Training lines drawn from a user's own text, in their own fonts."""

import itertools
import logging
import random
import textwrap
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, features

from jtrain.data.image_scan import Crop
from jtrain.data.vocabulary import Vocabulary, describe_characters
from jtrain.errors import InputError
from jtrain.recipes.ocr.drawn import DrawnLines
from jtrain.recipes.ocr.fonts import Font
from jtrain.recipes.ocr.lines import clean_label

logger = logging.getLogger(__name__)

_SIZES = (22, 28, 36)


class _Style(NamedTuple):
    font: Font
    size: int
    margins: tuple[int, int, int, int]
    """Left, top, right and bottom, around the ink."""
    ink: int
    paper: int


Drawable = dict[str, Sequence[Font]]
"""Texts, each with the fonts that have all of its characters."""


def cut_into_lines(paragraphs: Sequence[str], longest: int, enough: int) -> list[str]:
    """Return distinct texts, from all over `paragraphs`. A long one is broken at spaces, into pieces of any length."""
    rng, pieces = random.Random(0), dict[str, None]()
    for paragraph in rng.sample(paragraphs, len(paragraphs)):
        words = " ".join(clean_label(paragraph.replace("\N{SOFT HYPHEN}", "")).split())
        # Wrapping a stretch at a time lets the width vary within a paragraph.
        for stretch in _wrap(words, 5 * longest):
            width = longest if len(stretch) <= longest else rng.randint((longest + 2) // 3, longest)
            pieces |= dict.fromkeys(piece for piece in _wrap(stretch, width) if piece.strip("\u200c\u200d "))
        if len(pieces) >= enough:
            break
    return rng.sample(list(pieces), len(pieces))


def _wrap(text: str, width: int) -> list[str]:
    """Where a script has no spaces, a break may fall anywhere but between a letter and its marks."""
    pieces = textwrap.wrap(text, width)
    for index in range(len(pieces) - 1, 0, -1):
        marks = "".join(itertools.takewhile(_is_mark, pieces[index]))
        pieces[index - 1], pieces[index] = pieces[index - 1] + marks, pieces[index][len(marks) :].lstrip()
    return list(filter(None, pieces))


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")


def find_drawable(texts: Sequence[str], fonts: Sequence[Font], vocabulary: Vocabulary | None, origin: str) -> Drawable:
    """Leave out, with a warning, each text that no one font can draw whole or that `vocabulary` cannot spell."""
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


def hold_out(drawable: Drawable, share: float, most: int) -> tuple[Drawable, Drawable]:
    """Split texts for training and validation. A lone text serves for both, in other styles."""
    ranked = sorted(drawable, key=lambda text: zlib.crc32(text.encode()))
    held = {text: drawable[text] for text in ranked[: min(max(round(share * len(ranked)), 1), most)]}
    return {text: fonts for text, fonts in drawable.items() if text not in held} or held, held


class RenderedLines(DrawnLines):
    """`count` lines, which go through the texts in turn, each time in a new font and style."""

    def __init__(self, drawable: Drawable, count: int, split: str, crop: Crop) -> None:
        rng = random.Random(split)
        texts = list(itertools.islice(itertools.cycle(drawable), count))
        chosen = [_choose_style(text, drawable[text], rng) for text in texts]
        self._styles, self._sizes = [style for style, _ in chosen], [size for _, size in chosen]
        super().__init__(f"the rendered {split} lines", texts, self._styles, self._sizes, crop)

    def draw(self, row: int) -> Image.Image:
        text, style = self.texts[row], self._styles[row]
        face = style.font.face(style.size)
        left, top, right, bottom = map(int, face.getbbox(text, anchor="ls"))
        before, above, after, below = style.margins
        line = Image.new("L", (right - left + before + after, bottom - top + above + below), style.paper)
        ImageDraw.Draw(line).text((before - left, above - top), text, style.ink, face, anchor="ls")
        # Kerning and ligatures make the true size differ a little from the one that was promised.
        return line.resize(self._sizes[row], Image.Resampling.BILINEAR)


def _choose_style(text: str, fonts: Iterable[Font], rng: random.Random) -> tuple[_Style, tuple[int, int]]:
    font, size = rng.choice(list(fonts)), rng.choice(_SIZES)
    advance, top, bottom = font.measure(text)
    # Some crops hug the ink, and others keep the whole height of the type.
    room = (max(top + 0.8, 0), max(0.2 - bottom, 0)) if rng.random() < 0.5 or bottom - top < 0.4 else (0, 0)
    left, right = (1 + round(size * 0.5 * rng.random() ** 2) for _ in range(2))
    above, below = (1 + round(size * (least + 0.3 * rng.random() ** 2)) for least in room)
    style = _Style(font, size, (left, above, right, below), rng.randint(0, 100), rng.randint(170, 255))
    return style, (round(advance * size) + left + right, round((bottom - top) * size) + above + below)
