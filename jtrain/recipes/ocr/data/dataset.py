"""`LineDataset`, the labelled lines that every reader returns, and its synthetic and concatenated kinds."""

import abc
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from jtrain.data import cache
from jtrain.data.bad_rows import BadRow
from jtrain.data.dataset import Rows, digests
from jtrain.data.formats import images, text
from jtrain.data.image_cache import Pixels
from jtrain.data.image_dataset import ImageDataset
from jtrain.data.image_loader import Flaw, ImageLoader, ImageScan
from jtrain.recipes.ocr.config import OcrDataConfig
from jtrain.recipes.ocr.data.preprocess import BLANK_IN_GREY, TALL, TALL_ADVICE, choose_crop

# Zero-width spaces, direction marks and byte-order marks. The two joiners are kept, since they change letters' shapes.
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


class LineDataset(ImageDataset):
    """Images of one line each, with their texts. Texts and sizes are in memory, and images are read when needed."""

    noun = "lines"
    max_held_out = 5000

    texts: Sequence[str]
    is_read_in_grey = False

    def misread_rows(self) -> list[BadRow]:
        lengths, (widths, heights) = np.fromiter(map(len, self.texts), int), self.scan.sizes.T
        flaws = np.where(lengths > 0, self.scan.flaws, 0)
        return [
            *super().misread_rows(),
            *self.rows_with(flaws & Flaw.BLANK, "is blank, but has a label"),
            *self.rows_with((flaws & Flaw.BLANK_IN_GREY) * self.is_read_in_grey, BLANK_IN_GREY),
            # Three characters side by side are never this narrow.
            *self.rows_with((heights > TALL * widths) & (lengths >= 3), f"has text that runs downwards; {TALL_ADVICE}"),
        ]

    def labels(self, rows: Rows) -> list[str]:
        return [self.texts[row] for row in rows.tolist()]

    def label_digest(self, rows: Rows) -> int:
        return cache.digest("\n".join(self.labels(rows)))

    def image_errors(self, errors: dict[int, str]) -> list[BadRow]:
        """Turn the causes of images' faults, by row, into bad rows."""
        return [self.bad_row(row, f"{self.names[row]} {cause}") for row, cause in errors.items()]


class SyntheticLines(LineDataset):
    """Lines that are drawn when needed.

    A line is identified by the `repr` of its text and style, so that must hold all that decides the picture. Runs
    store fingerprints of it: renaming a style's class or fields would keep them from resuming. `sizes` must be those
    of the images that `draw` returns.
    """

    def __init__(
        self,
        origin: str,
        texts: Sequence[str],
        styles: Sequence[Any],
        sizes: Sequence[tuple[int, int]],
        data: OcrDataConfig,
    ) -> None:
        self.origin, self.texts, self.crop = origin, texts, choose_crop(data)
        self._styles, self._drawn_sizes = styles, sizes
        self.names = [f"drawn-{number}" for number in range(1, len(texts) + 1)]
        identities = [repr(pair).encode() for pair in zip(texts, styles, strict=True)]
        crc32s = np.fromiter(map(zlib.crc32, identities), np.uint32)
        self.scan = ImageScan.flawless(np.array(sizes), digests(identities), crc32s)
        if self.crop.name:
            name = f"synthetic lines {self.crop.name} {Image.__version__} {cache.digest(self.scan.digests)}"
            loader = ImageLoader(self.crop, workers=data.workers)
            entry = cache.cached(name, lambda: {"sizes": loader.scan(len(texts), self.content, origin)[0].sizes})
            self.scan = self.scan._replace(sizes=entry["sizes"])

    @abc.abstractmethod
    def draw(self, row: int) -> Image.Image:
        """Return the line before it is cropped."""

    def read(self, rows: Sequence[int]) -> Iterator[tuple[int, Image.Image]]:
        return ((int(self.scan.digests[row]), self.crop.apply(self.draw(row))) for row in rows)

    def content(self, row: int) -> bytes:
        return images.encode_png(self.draw(row))


class ConcatenatedLines(LineDataset):
    """The rows of one data set, then those of another. It is only trained on, so it does not supply `content`."""

    def __init__(self, first: LineDataset, second: LineDataset) -> None:
        self._first, self._second, self.origin = first, second, first.origin
        self.names, self.texts = [*first.names, *second.names], [*first.texts, *second.texts]
        self.scan = ImageScan._make(map(np.concatenate, zip(first.scan, second.scan, strict=True)))

    def _locate(self, row: int) -> tuple[LineDataset, int]:
        return (self._first, row) if row < len(self._first) else (self._second, row - len(self._first))

    def image(self, row: int) -> Image.Image:
        lines, row = self._locate(row)
        return lines.image(row)

    def pixels(self, rows: Sequence[int], loader: ImageLoader) -> list[Pixels]:
        count = len(self._first)
        first = iter(self._first.pixels([row for row in rows if row < count], loader))
        second = iter(self._second.pixels([row - count for row in rows if row >= count], loader))
        return [next(first if row < count else second) for row in rows]

    def bad_row(self, row: int, cause: str) -> BadRow:
        lines, row = self._locate(row)
        return lines.bad_row(row, cause)


def clean_label(label: str) -> str:
    """Remove the differences that no image can show: invisible characters, Unicode forms and outer spaces."""
    return text.normalise(_INVISIBLE.sub("", label)).replace("\N{NO-BREAK SPACE}", " ").strip()
