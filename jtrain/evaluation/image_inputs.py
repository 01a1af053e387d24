"""What a user gives `predict`: image files, folders of them, Pillow images and arrays."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from jtrain.data.formats import images
from jtrain.errors import BadInputError, InputError


def expand(inputs: Iterable[Any]) -> Iterator[tuple[str | int, Any]]:
    """Yield each input with a name, which is its path or else its position. A folder is replaced by its images."""
    for position, item in enumerate(inputs):
        if not isinstance(item, str | os.PathLike):
            yield position, item
            continue
        paths = images.find_images(os.fspath(item)) if os.path.isdir(item) else iter(())
        yield from ((path, path) for path in itertools.chain([next(paths, os.fspath(item))], paths))


def open_image(item: Any) -> Image.Image:
    """Return a path, a Pillow image or an array as an upright 8-bit image."""
    if isinstance(item, str | os.PathLike):
        if os.path.isdir(item) and os.access(item, os.R_OK):
            raise BadInputError("is a folder with no images in it")
        return images.decode(images.read_file(item))
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or not (item.ndim == 2 or (item.ndim == 3 and item.shape[2] in (3, 4))):
            raise InputError(f"An array must be uint8 [h, w], [h, w, 3] or [h, w, 4], not {item.dtype} {item.shape}.")
        item = Image.fromarray(item)
    if not isinstance(item, Image.Image):
        raise InputError(f"An input must be a path, a Pillow image or a NumPy array, not {type(item).__name__}.")
    if not item.width * item.height:
        raise BadInputError("has no pixels")
    return images.to_display_image(item)
