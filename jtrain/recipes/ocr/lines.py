"""Labelled text lines, wherever they come from."""

import abc
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt32
from PIL import Image

from jtrain.data import images, text
from jtrain.data.image_scan import UNCROPPED, Crop
from jtrain.data.problems import Problem
from jtrain.errors import InputError

# Zero-width spaces, direction marks and byte-order marks. The two joiners stay: they change how letters look.
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


class Lines(abc.ABC):
    """Labels and image sizes in memory; the images are read when asked for."""

    origin: str
    numbers: Int[np.ndarray, " n"]
    """Each one's line or record number in `origin`, from 1."""
    names: Sequence[str]
    texts: Sequence[str]
    sizes: Int[np.ndarray, "n 2"]
    """Width and height; zeros where the image cannot be read."""
    checksums: UInt32[np.ndarray, " n"]
    problems: Sequence[Problem] = ()
    crop: Crop = UNCROPPED
    """Both `sizes` and `image` are of the cropped images."""

    @abc.abstractmethod
    def content(self, row: int) -> bytes:
        """Return the image as a file's bytes."""

    def image(self, row: int) -> Image.Image:
        try:
            return self.crop.apply(images.decode(self.content(row)))
        except images.ImageError as error:
            raise InputError(f"{self.problem(row, f'{self.names[row]} {error}')}. It was whole when checked.") from None

    def problem(self, row: int, cause: str) -> Problem:
        return Problem(self.origin, int(self.numbers[row]), cause, row)

    def place(self, row: int) -> str:
        return self.problem(row, "").place


class JoinedLines(Lines):
    """The rows of one set, then those of another."""

    def __init__(self, first: Lines, second: Lines) -> None:
        self._first, self._second, self.origin = first, second, first.origin
        self.names, self.texts = [*first.names, *second.names], [*first.texts, *second.texts]
        self.sizes = np.concatenate([first.sizes, second.sizes])
        self.checksums = np.concatenate([first.checksums, second.checksums])

    def _find(self, row: int) -> tuple[Lines, int]:
        count = len(self._first.texts)
        return (self._first, row) if row < count else (self._second, row - count)

    def content(self, row: int) -> bytes:
        lines, row = self._find(row)
        return lines.content(row)

    def image(self, row: int) -> Image.Image:
        lines, row = self._find(row)
        return lines.image(row)

    def problem(self, row: int, cause: str) -> Problem:
        lines, row = self._find(row)
        return lines.problem(row, cause)


def clean_label(label: str) -> str:
    """Remove the differences that no image can show."""
    return text.normalise(_INVISIBLE.sub("", label)).replace("\N{NO-BREAK SPACE}", " ").strip()
