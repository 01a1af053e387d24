"""Labelled text lines, and the annotation files that list them."""

import abc
import os
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int, UInt32
from PIL import Image

from jtrain.data import images, text
from jtrain.data.image_scan import scan_files
from jtrain.data.problems import Problem
from jtrain.errors import InputError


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

    @abc.abstractmethod
    def content(self, row: int) -> bytes:
        """Return the image as a file's bytes."""

    def image(self, row: int) -> Image.Image:
        try:
            return images.decode(self.content(row))
        except images.ImageError as error:
            raise InputError(f"{self.problem(row, f'{self.names[row]} {error}')}. It was whole when checked.") from None

    def problem(self, row: int, cause: str) -> Problem:
        return Problem(self.origin, int(self.numbers[row]), cause)


class AnnotatedLines(Lines):
    """The rows of a `path<TAB>text` file. Paths are relative to `root`, or else to the file."""

    def __init__(self, file: str, root: str | None, quoted: bool | None) -> None:
        self.origin = file
        rows = text.read_lines(file)
        if not any("\t" in row for row in rows):
            first = next(((number, row) for number, row in enumerate(rows, 1) if row.strip()), None)
            found = (
                f"{file}:{first[0]}: no row has a tab; this one is {first[1][:80]!r}" if first else f"{file} is empty"
            )
            raise InputError(f"{found}. Each row must be an image's path, a tab, and its text.")
        if quoted is None:
            quoted = text.uses_spreadsheet_quotes(file, rows)
        folder = root or os.path.dirname(file)
        numbers, paths, texts, problems = [], [], [], []
        for number, row in enumerate(rows, 1):
            # Joining files leaves their byte-order marks at the starts of rows.
            cells = [cell.strip() for cell in row.removeprefix("\ufeff").split("\t")]
            if quoted:
                cells = [text.unquote(cell).strip() for cell in cells]
            if not any(cells):
                continue
            if cause := _row_fault(cells):
                problems.append(Problem(file, number, cause))
                continue
            numbers.append(number)
            paths.append(text.resolve_path(cells[0], folder))
            texts.append(clean_label(cells[1]))
        self.numbers, self.names, self.texts = np.array(numbers, int), paths, texts
        self.sizes, self.checksums, errors = scan_files(paths, f"{file} in {root}" if root else file)
        for index, cause in errors.items():
            is_header = index == 0 and not os.path.splitext(paths[0])[1]
            problems.append(
                self.problem(index, f"{paths[index]} {cause}" + "; remove this row if it is a header" * is_header)
            )
        self.problems = problems

    def content(self, row: int) -> bytes:
        return images.read_file(self.names[row])


def clean_label(label: str) -> str:
    """Remove the differences that no image can show."""
    return text.normalise(label).replace("\N{NO-BREAK SPACE}", " ").strip()


def _row_fault(cells: list[str]) -> str | None:
    if len(cells) == 1:
        return f"no tab between the image's path and its text in {cells[0][:80]!r}"
    if not cells[0]:
        return "no image path before the tab"
    if any(cells[2:]):
        return "more than two columns; a row is an image's path, one tab, and its text"
    return None
