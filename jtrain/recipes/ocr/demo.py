"""Built-in lines: words, numbers and random strings in the DejaVu fonts that come with matplotlib."""

import functools
import random
import string
import zlib
from typing import NamedTuple

from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from jtrain.data.image_scan import UNCROPPED, Crop
from jtrain.recipes.ocr import fonts, words
from jtrain.recipes.ocr.drawn import DrawnLines

_HEIGHT, _BASELINE = 32, 25
_LONGEST_TEXT = 22
_MOST_VALIDATION_LINES = 1000
_WORDS = {"english": words.ENGLISH.split(), "vietnamese": words.VIETNAMESE.split()}


class _Style(NamedTuple):
    font: str
    size: int
    margin: int
    rise: int
    ink: int
    paper: int


class _Glyph(NamedTuple):
    mask: Image.Image
    left: int
    top: int
    advance: int


class DemoLines(DrawnLines):
    """`count` training lines, or a tenth as many for validation."""

    def __init__(self, split: str, count: int, crop: Crop = UNCROPPED) -> None:
        if split == "valid":
            count = min(max(count // 10, 1), _MOST_VALIDATION_LINES)
        rng = random.Random(split)
        texts = compose_texts(split, count, rng)
        self._styles = [_choose_style(text, rng) for text in texts]
        self._sizes = [(_width(text, style), _HEIGHT) for text, style in zip(texts, self._styles, strict=True)]
        super().__init__(f"the demo's {split} lines", texts, self._styles, self._sizes, crop)

    def draw(self, row: int) -> Image.Image:
        # Pasting cached glyphs is many times faster than having FreeType lay out each line.
        style = self._styles[row]
        line, x = Image.new("L", self._sizes[row], style.paper), style.margin
        for character in self.texts[row]:
            glyph = _glyph(style.font, style.size, character)
            line.paste(style.ink, (x + glyph.left, _BASELINE - style.rise + glyph.top), glyph.mask)
            x += glyph.advance
        return line


def compose_texts(split: str, count: int, rng: random.Random) -> list[str]:
    """A text's checksum decides which split it can be in."""
    texts: list[str] = []
    while len(texts) < count:
        text = _compose(rng)
        if (zlib.crc32(text.encode()) % 8 == 0) == (split == "valid"):
            texts.append(text)
    return texts


def _compose(rng: random.Random) -> str:
    language = rng.choice(list(_WORDS))
    text, *others = (_token(language, rng) for _ in range(rng.randint(1, 4)))
    for token in others:
        if len(text) + 1 + len(token) <= _LONGEST_TEXT:
            text += " " + token
    return text


def _token(language: str, rng: random.Random) -> str:
    kind = rng.random()
    if kind < 0.12:
        return "".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(3, 8)))
    if kind < 0.27:
        a, b = rng.randint(1, 9999), rng.randint(0, 59)
        date = f"{a % 28 + 1:02}/{b % 12 + 1:02}/{1990 + a % 40}"
        return rng.choice([f"{a}", f"{a}.{b:02}", f"${a:,}", f"{a % 24}:{b:02}", f"{b}%", f"({b})", f"#{a}-{b}", date])
    word = rng.choices([str.lower, str.capitalize, str.upper], [6, 3, 1])[0](rng.choice(_WORDS[language]))
    return word + rng.choice(",.:!?") if kind > 0.92 else word


def _choose_style(text: str, rng: random.Random) -> _Style:
    font = rng.choice([font for font in fonts.BUILT_IN if _characters(font).issuperset(text)])
    size = rng.randint(18, 22)
    return _Style(font, size, rng.randint(5, 9), rng.randint(0, 1), rng.randint(0, 90), rng.randint(180, 255))


def _width(text: str, style: _Style) -> int:
    return 2 * style.margin + sum(_glyph(style.font, style.size, character).advance for character in text)


@functools.cache
def _characters(font: str) -> frozenset[str]:
    return frozenset(map(chr, FT2Font(fonts.built_in_path(font)).get_charmap()))


@functools.cache
def _face(font: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(fonts.built_in_path(font), size, layout_engine=ImageFont.Layout.BASIC)


@functools.cache
def _glyph(font: str, size: int, character: str) -> _Glyph:
    face = _face(font, size)
    left, top, right, bottom = map(int, face.getbbox(character, anchor="ls"))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), character, 255, face, anchor="ls")
    return _Glyph(mask, left, top, round(face.getlength(character)))
