"""Opens font files, and finds which characters each has a real glyph for."""

import collections
import dataclasses
import functools
import os
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import PIL
from PIL import ImageFont

from jtrain.data import cache
from jtrain.errors import InputError
from jtrain.reporting.pictures import font_folder

BUILT_IN = (
    "DejaVuSans",
    "DejaVuSans-Bold",
    "DejaVuSans-Oblique",
    "DejaVuSansMono",
    "DejaVuSansMono-Bold",
    "DejaVuSerif",
    "DejaVuSerif-Bold",
    "DejaVuSerif-Italic",
)
_LIKE_TIMES = ("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic")
_SUFFIXES = (".ttf", ".otf", ".ttc", ".otc")
_REFERENCE_SIZE = 64
# A fallback font maps a whole block of characters to one placeholder glyph, which must not count.
_MAX_CHARACTERS_PER_GLYPH = 16


class Extent(NamedTuple):
    """The size of some text, in units of the font size. `top` and `bottom` are measured down from the baseline."""

    advance: float
    top: float
    bottom: float


@dataclasses.dataclass(frozen=True)
class Font:
    """A font file. Its `repr` has the checksum and not the path, so that moving it changes no fingerprint."""

    path: str = dataclasses.field(repr=False)
    checksum: int

    @property
    def is_monospaced(self) -> bool:
        narrow, wide = map(_extents(self).__getitem__, "im")
        return bool(narrow and wide and narrow.advance == wide.advance)

    def face(self, size: int) -> ImageFont.FreeTypeFont:
        return _face(self, size)

    def lacks(self, characters: Iterable[str]) -> set[str]:
        """Return the characters that have no glyph in this font, or a blank one although they are visible."""
        extents = _extents(self)
        return {character for character in characters if extents[character] is None}

    def measure(self, text: str) -> Extent:
        """Estimate a text's extent from its characters', which is much faster than laying it out."""
        advances, tops, bottoms = zip(*filter(None, map(_extents(self).__getitem__, text)), strict=True)
        return Extent(sum(advances), min(tops), max(bottoms))


Drawable = list[tuple[str, Sequence[Font]]]
"""Texts, each with the fonts that have all of its characters. A common text, such as a lone digit, may recur."""


def needs_shaping(character: str) -> bool:
    """Tell whether a character's form or place depends on its neighbours."""
    return unicodedata.bidirectional(character) in ("R", "AL") or unicodedata.category(character).startswith("M")


def built_in_path(name: str) -> str:
    return os.fspath(font_folder() / f"{name}.ttf")


def built_in_paths(are_degraded: bool) -> list[str]:
    """Return the fonts to use when none is named. Clean lines keep to DejaVu, on which stored fingerprints depend."""
    return [*map(built_in_path, BUILT_IN + _LIKE_TIMES if are_degraded else BUILT_IN)]


def open_fonts(paths: Sequence[str]) -> list[Font]:
    """Open font files, and those in and below folders.

    A font that is named or linked to twice is listed twice, and so is drawn twice as often.
    """
    files: list[Path] = []
    for path in map(Path, paths):
        inside = (file for file in path.rglob("[!.]*") if file.suffix.lower() in _SUFFIXES)
        if not (found := sorted(inside) if path.is_dir() else [path]):
            raise InputError(f"data.fonts: {path} has no font file ({', '.join(_SUFFIXES)}) in it.")
        files += found
    targets = [*map(os.path.realpath, files)]
    opened = {target: _open_font(file) for target, file in dict(zip(targets, files, strict=True)).items()}
    return [opened[target] for target in targets]


def measure_ahead(fonts: Iterable[Font], characters: Iterable[str]) -> None:
    """Measure characters in every font, through the disk cache. For a thousand fonts, that saves a minute."""
    alphabet = "".join(sorted(characters))
    for font in fonts:

        def measure(font: Font = font) -> cache.Entry:
            return {"extents": [_measure(font, character) for character in alphabet]}

        found = cache.cached(f"font {font.checksum} {PIL.__version__} {alphabet}", measure)["extents"]
        _extents(font).update(zip(alphabet, (extent and Extent(*extent) for extent in found), strict=True))


def _open_font(file: Path) -> Font:
    try:
        font = Font(os.fspath(file), zlib.crc32(file.read_bytes()))
        font.face(_REFERENCE_SIZE)
        _open_for_charmap(font)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        hint = """ Write several as "['a.ttf', 'b.ttf']".""" if "," in file.name else ""
        raise InputError(f"data.fonts: {file} cannot be read as a scalable font ({cause})." + hint) from None
    return font


@functools.lru_cache(2048)
def _face(font: Font, size: int) -> ImageFont.FreeTypeFont:
    # `truetype` would look for a file of the same name among the system's fonts if this one failed.
    return ImageFont.FreeTypeFont(font.path, size)


def _open_for_charmap(font: Font) -> Any:
    from matplotlib.ft2font import FT2Font

    return FT2Font(font.path)


@functools.cache
def _mapped_characters(font: Font) -> frozenset[str]:
    glyphs = _open_for_charmap(font).get_charmap()
    uses = collections.Counter(glyphs.values())
    return frozenset(chr(code) for code, glyph in glyphs.items() if glyph and uses[glyph] <= _MAX_CHARACTERS_PER_GLYPH)


class _Extents(dict[str, Extent | None]):
    """A font's characters, each measured when it is first looked up. One that the font lacks has None."""

    def __init__(self, font: Font) -> None:
        self._font = font

    def __missing__(self, character: str) -> Extent | None:
        return self.setdefault(character, _measure(self._font, character))


_extents = functools.cache(_Extents)


def _measure(font: Font, character: str) -> Extent | None:
    if character not in _mapped_characters(font):
        return None
    face = font.face(_REFERENCE_SIZE)
    _, top, _, bottom = face.getbbox(character, anchor="ls")
    if unicodedata.category(character) not in ("Zs", "Cf") and face.getmask(character).getbbox() is None:
        return None
    return Extent(face.getlength(character) / _REFERENCE_SIZE, top / _REFERENCE_SIZE, bottom / _REFERENCE_SIZE)
