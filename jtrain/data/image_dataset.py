"""Data sets of images. A scan checks once that each image decodes, so that later runs open none until they need it."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32, UInt64
from PIL import Image

from jtrain.data import cache
from jtrain.data.bad_rows import BadRow
from jtrain.data.dataset import Dataset, Digests, GroupKeys, Rows
from jtrain.data.formats import images
from jtrain.errors import BadInputError, InputError


class ImageScan(NamedTuple):
    """What is known of each image without opening it again. The rows of images that cannot be read are zeros."""

    sizes: Int[np.ndarray, "n 2"]
    """Width and height, after cropping."""
    digests: UInt64[np.ndarray, " n"]
    crc32s: UInt32[np.ndarray, " n"]
    """What identified an image in format version 1. Only runs that began in that version use them."""


class Crop(NamedTuple):
    """What is done to each image as soon as it is decoded. `name` is part of the scan's cache key."""

    name: str
    apply: Callable[[Image.Image], Image.Image]


def _whole(image: Image.Image) -> Image.Image:
    return image


UNCROPPED = Crop("", _whole)


class ImageDataset(Dataset):
    """Rows that each have one image. A subclass sets `names` and `scan`, and adds its labels."""

    hint_if_empty = " Are its paths relative to it, or to data.root?"

    names: Sequence[str]
    """Each image's path, or another name for it."""
    scan: ImageScan
    line_numbers: Sequence[int] | Int[np.ndarray, " n"] | None = None
    """Each row's line in `origin`. By default rows are numbered from 1."""
    crop: Crop = UNCROPPED

    def __len__(self) -> int:
        return len(self.names)

    def content(self, row: int) -> bytes:
        """Return the image as a file's bytes. By default its name is its path."""
        return images.read_file(self.names[row])

    def image(self, row: int) -> Image.Image:
        try:
            return self.crop.apply(images.decode(self.content(row)))
        except BadInputError as error:
            raise InputError(f"{self.place(row)}: {self.names[row]} {error}. It was intact when checked.") from None

    def bad_row(self, row: int, cause: str) -> BadRow:
        return BadRow(self.origin, row + 1 if self.line_numbers is None else int(self.line_numbers[row]), cause, row)

    def place(self, row: int) -> str:
        return self.bad_row(row, "").place

    def input_digests(self, rows: Rows) -> Digests:
        return self.scan.digests[rows]

    def group_keys_v1(self, rows: Rows) -> GroupKeys:
        return self.scan.crc32s[rows]


def scan_images(
    count: int,
    read: Callable[[int], bytes],
    origin: str,
    crop: Crop = UNCROPPED,
    stamps: UInt64[np.ndarray, " n"] | None = None,
) -> tuple[ImageScan, dict[int, str]]:
    """Decode `count` images, and return their scan and the causes of the failures, by row.

    Without `stamps` nothing is cached: wrap the call in `cache.cached`.
    """

    def measure(row: int) -> tuple[tuple[int, int], int, int]:
        content = read(row)
        return crop.apply(images.decode(content)).size, cache.digest(content), zlib.crc32(content)

    scan = ImageScan(np.zeros((count, 2), np.int32), np.zeros(count, np.uint64), np.zeros(count, np.uint32))
    return scan, cache.scan(f"images {crop.name} {origin}", origin, scan, measure, stamps)


def scan_files(paths: Sequence[str], origin: str, crop: Crop = UNCROPPED) -> tuple[ImageScan, dict[int, str]]:
    """Scan image files, opening only those that are new or changed since the last scan of this `origin`."""
    stamps = np.fromiter(map(cache.file_stamp, paths), np.uint64, len(paths))
    return scan_images(len(paths), lambda row: images.read_file(paths[row]), origin, crop, stamps)
