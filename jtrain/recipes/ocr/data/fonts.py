"""Opens font files, and finds which characters each has a real glyph for."""

import collections
import dataclasses
import functools
import os
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import ImageFont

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

    def face(self, size: int) -> ImageFont.FreeTypeFont:
        return _face(self, size)

    def lacks(self, characters: Iterable[str]) -> set[str]:
        """Return the characters that have no glyph in this font, or a blank one although they are visible."""
        return {character for character in characters if _extent(self, character) is None}

    def measure(self, text: str) -> Extent:
        """Estimate a text's extent from its characters', which is much faster than laying it out."""
        advances, tops, bottoms = zip(*filter(None, (_extent(self, character) for character in text)), strict=True)
        return Extent(sum(advances), min(tops), max(bottoms))


def built_in_path(name: str) -> str:
    return os.fspath(font_folder() / f"{name}.ttf")


def open_fonts(paths: Sequence[str]) -> list[Font]:
    """Open font files, and those in and below folders. With no path, these are the built-in DejaVu fonts."""
    files: list[Path] = []
    for path in map(Path, paths or map(built_in_path, BUILT_IN)):
        inside = (file for file in path.rglob("[!.]*") if file.suffix.lower() in _SUFFIXES)
        if not (found := sorted(inside) if path.is_dir() else [path]):
            raise InputError(f"data.fonts: {path} has no font file ({', '.join(_SUFFIXES)}) in it.")
        files += found
    return list(map(_open_font, files))


def _open_font(file: Path) -> Font:
    try:
        font = Font(os.fspath(file), zlib.crc32(file.read_bytes()))
        font.face(_REFERENCE_SIZE)
        _mapped_characters(font)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        hint = """ Write several as "['a.ttf', 'b.ttf']".""" if "," in file.name else ""
        raise InputError(f"data.fonts: {file} cannot be read as a scalable font ({cause})." + hint) from None
    return font


@functools.lru_cache(512)
def _face(font: Font, size: int) -> ImageFont.FreeTypeFont:
    # `truetype` would look for a file of the same name among the system's fonts if this one failed.
    return ImageFont.FreeTypeFont(font.path, size)


@functools.cache
def _mapped_characters(font: Font) -> frozenset[str]:
    from matplotlib.ft2font import FT2Font

    glyphs = FT2Font(font.path).get_charmap()
    uses = collections.Counter(glyphs.values())
    return frozenset(chr(code) for code, glyph in glyphs.items() if glyph and uses[glyph] <= _MAX_CHARACTERS_PER_GLYPH)


@functools.cache
def _extent(font: Font, character: str) -> Extent | None:
    if character not in _mapped_characters(font):
        return None
    face = font.face(_REFERENCE_SIZE)
    _, top, _, bottom = face.getbbox(character, anchor="ls")
    if unicodedata.category(character) not in ("Zs", "Cf") and face.getmask(character).getbbox() is None:
        return None
    return Extent(face.getlength(character) / _REFERENCE_SIZE, top / _REFERENCE_SIZE, bottom / _REFERENCE_SIZE)
