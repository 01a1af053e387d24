"""Lines that are drawn when asked for, not read from files."""

import abc
import zlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from jtrain.data import cache
from jtrain.data.image_scan import Crop, scan_images
from jtrain.data.images import encode_png
from jtrain.recipes.ocr.lines import Lines


class DrawnLines(Lines):
    def __init__(
        self, origin: str, texts: Sequence[str], styles: Sequence[object], sizes: Sequence[tuple[int, int]], crop: Crop
    ) -> None:
        """A style's `repr` must say all that decides the picture, and `sizes` must be those that `draw` gives."""
        self.origin, self.texts, self.crop, self.sizes = origin, texts, crop, np.array(sizes)
        self.numbers = np.arange(1, len(texts) + 1)
        self.names = [f"drawn-{number}" for number in range(1, len(texts) + 1)]
        checksums = [zlib.crc32(repr(pair).encode()) for pair in zip(texts, styles, strict=True)]
        self.checksums = np.array(checksums, np.uint32)
        if crop.name:
            key = f"drawn lines 1{crop.name}: {Image.__version__} {self.checksums.tobytes().hex()}"
            if (scan := cache.read_scan(key)) is None:
                scan = {"sizes": scan_images(range(len(texts)), len(texts), self.content, origin, crop).sizes}
                cache.write_scan(key, scan)
            self.sizes = scan["sizes"]

    @abc.abstractmethod
    def draw(self, row: int) -> Image.Image: ...

    def image(self, row: int) -> Image.Image:
        return self.crop.apply(self.draw(row))

    def content(self, row: int) -> bytes:
        return encode_png(self.draw(row))
