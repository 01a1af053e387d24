"""Checks that images decode, and remembers their sizes, so that later runs open none of them."""

import logging
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32
from PIL import Image
from tqdm import tqdm

from jtrain.data import cache, images

logger = logging.getLogger(__name__)


class ImageScan(NamedTuple):
    sizes: Int[np.ndarray, "n 2"]
    """Width and height as seen; zeros for an image in `errors`."""
    checksums: UInt32[np.ndarray, " n"]
    errors: dict[int, str]


class Crop(NamedTuple):
    """What is done to each image before it is measured."""

    name: str
    """Tells its scans from those of other crops in the cache."""
    apply: Callable[[Image.Image], Image.Image]


def _whole(image: Image.Image) -> Image.Image:
    return image


UNCROPPED = Crop("", _whole)


def scan_images(
    indices: Sequence[int], total: int, read: Callable[[int], bytes], name: str, crop: Crop = UNCROPPED
) -> ImageScan:
    """Decode the images at `indices`, out of `total`."""
    scan = ImageScan(np.zeros((total, 2), np.int32), np.zeros(total, np.uint32), {})
    if indices:
        logger.info("Checking %s images of %s; the result is cached.", f"{len(indices):,}", name)
    for index in tqdm(indices, unit=" images", leave=False, disable=None, delay=1):
        try:
            content = read(index)
            scan.sizes[index], scan.checksums[index] = crop.apply(images.decode(content)).size, zlib.crc32(content)
        except images.ImageError as error:
            scan.errors[index] = str(error)
    return scan


def scan_files(paths: Sequence[str], name: str, crop: Crop = UNCROPPED) -> ImageScan:
    """Scan image files, opening only those that are new or changed since the last scan under this `name`."""
    key = f"image files 1{crop.name}: {name}"
    stamps = np.fromiter(map(cache.file_stamp, paths), np.uint64, len(paths))
    cached = cache.read_scan(key)
    known = np.zeros(len(paths), bool) if cached is None else np.isin(stamps, cached["stamps"])
    scan = scan_images(
        np.flatnonzero(~known).tolist(), len(paths), lambda index: images.read_file(paths[index]), name, crop
    )
    if cached is not None:
        rows = np.searchsorted(cached["stamps"], stamps[known])
        scan.sizes[known], scan.checksums[known] = cached["sizes"][rows], cached["checksums"][rows]
    good = np.flatnonzero(scan.sizes[:, 0])
    if len(good) > known.sum():
        good = good[stamps[good].argsort()]
        cache.write_scan(key, {"stamps": stamps[good], "sizes": scan.sizes[good], "checksums": scan.checksums[good]})
    return scan
