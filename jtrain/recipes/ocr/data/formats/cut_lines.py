"""Lines that are marked on larger images, and are cut out of them once."""

import dataclasses
import io
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jtrain.data import cache
from jtrain.data.bad_rows import BadRow
from jtrain.data.dataset import Digests, Rows, digests
from jtrain.data.formats import images
from jtrain.data.image_loader import ImageLoader
from jtrain.errors import BadInputError
from jtrain.recipes.ocr.data.dataset import LineDataset, clean_label
from jtrain.recipes.ocr.pages import cutting, page_images
from jtrain.recipes.ocr.pages.document import Line

logger = logging.getLogger(__name__)


class MarkedPage(NamedTuple):
    """An image, and the lines that `file` marks on it."""

    file: str
    image: str
    lines: Sequence[Line]
    number: int | None = None
    """The page of the image's file, from 1, or None if it must have only one."""
    size: tuple[float, float] | None = None
    """The page's size in the units of the lines' coordinates. By default they are pixels."""


class CutLines(LineDataset):
    """The transcribed lines of some pages. A page's lines are held out together.

    The cuts are kept in the disk cache, so that reading a line does not decode its page. A line is identified by its
    page's file and its outline, since another version of OpenCV may cut it a little differently.
    """

    def __init__(
        self, origin: str, pages: Sequence[MarkedPage], bad_rows: Sequence[BadRow], loader: ImageLoader
    ) -> None:
        self.origin, self.crop = origin, loader.crop
        transcribed = (page._replace(lines=[line for line in page.lines if clean_label(line.text)]) for page in pages)
        self._pages = [page for page in transcribed if page.lines]
        self._places = [(number, at) for number, page in enumerate(self._pages) for at in range(len(page.lines))]
        if blank := sum(len(page.lines) for page in pages) - len(self._places):
            logger.info("%d lines of %s have no text, and are left out.", blank, origin)
        self._latest: tuple[int, cache.Entry] = -1, {}
        marked = [(page, line) for page in self._pages for line in page.lines]
        self.names = [f"{page.file}#{line.id}" for page, line in marked]
        self.texts = [clean_label(line.text) for _, line in marked]
        keys = digests(f"{image_digest(page.image)} {page.number or 1}" for page in self._pages)
        self.pages = keys[[number for number, _ in self._places]]
        self._identities = digests(f"{key} {_outline(*x)}" for key, x in zip(self.pages.tolist(), marked, strict=True))
        self.scan, errors = loader.scan(len(marked), self._cut, origin, self._identities)
        errors |= {row: "has a text of several lines" for row, label in enumerate(self.texts) if "\n" in label}
        self.bad_rows = [*bad_rows, *self.image_errors(errors)]

    def content(self, row: int) -> bytes:
        try:
            return self._cut(row)
        except BadInputError as error:
            raise self._no_longer_intact(row, error) from None

    def input_digests(self, rows: Rows) -> Digests:
        return self._identities[rows]

    def bad_row(self, row: int, cause: str) -> BadRow:
        page, line = self._locate(row)
        cause = cause.removeprefix(self.names[row]) if cause.startswith(self.names[row]) else f": {cause}"
        return BadRow(page.file, line.source_line, f"the line {line.id}{cause}", row)

    def place(self, row: int) -> str:
        return f"{self.bad_row(row, '').place} (line {self._locate(row)[1].id})"

    def _locate(self, row: int) -> tuple[MarkedPage, Line]:
        number, at = self._places[row]
        return self._pages[number], self._pages[number].lines[at]

    def _cut(self, row: int) -> bytes:
        number, at = self._places[row]
        if (latest := self._latest)[0] != number:
            page = self._pages[number]
            name = f"cut lines {os.path.abspath(page.file)} {os.path.abspath(page.image)} {page.number}"
            stamp = cache.file_stamp(page.image), cache.digest(" ".join(_outline(page, line) for line in page.lines))
            self._latest = latest = number, cache.cached(name, lambda: _cut_page(page), stamp)
        if error := latest[1]["errors"][at]:
            raise BadInputError(error)
        return latest[1]["content"][slice(*latest[1]["offsets"][at : at + 2])].tobytes()


def image_digest(path: str) -> int:
    """Identify an image file by its content, which is read only if the file has changed. A missing one gives 0."""
    try:
        name, stamp = f"file digest {os.path.abspath(path)}", cache.file_stamp(path)
        return cache.cached(name, lambda: {"digest": cache.digest(images.read_file(path))}, stamp)["digest"]
    except BadInputError:
        return 0


def _outline(page: MarkedPage, line: Line) -> str:
    shapes = [None if points is None else points.tolist() for points in (line.polygon, line.baseline)]
    return f"{page.size} {shapes} {line.fault}"


def _cut_page(page: MarkedPage) -> cache.Entry:
    """Return the lines as PNG files, one after another, and the cause for each that cannot be cut."""
    pixels, lines = np.zeros((0, 0), np.uint8), page.lines
    try:
        content = images.read_file(page.image)
        image = page_images.open_page(content, page.number) if page.number else page_images.open_only_page(content)
    except BadInputError as error:
        lines = [dataclasses.replace(line, fault=f"is on {page.image}, which {error}") for line in lines]
    else:
        try:
            pixels, lines = np.asarray(image), cutting.fit_to_image(lines, page.size, image)
        except BadInputError as error:
            lines = [dataclasses.replace(line, fault=f"is in a file that {error}") for line in lines]
    buffer, offsets, errors = io.BytesIO(), [0], []
    for line in lines:
        try:
            cutting.cut_line(pixels, line).save(file := io.BytesIO(), "PNG", compress_level=1)
            buffer.write(file.getvalue())
            errors.append("")
        except BadInputError as error:
            errors.append(str(error))
        offsets.append(buffer.tell())
    return {"content": np.frombuffer(buffer.getvalue(), np.uint8), "offsets": offsets, "errors": errors}
