"""What a user gives `predict`: image files, folders of them, files' bytes, open files, Pillow images and arrays."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jtrain.contract.recipe import Row
from jtrain.data.formats import images
from jtrain.errors import BadInputError, InputError
from jtrain.evaluation.prediction import is_file_content, read_content

_LAZY_IMAGES = threading.Lock()
"""Pillow reads a file when its pixels are first needed, and two threads may be given the same image."""


class _Page(NamedTuple):
    """One picture of a file."""

    file: images.ImageFile
    position: int


def expand(
    inputs: Iterable[Any], choose: Callable[[str, Iterable[str]], Iterable[str]] = lambda folder, paths: paths
) -> Iterator[tuple[str | int, Any]]:
    """Yield each picture, for `open_image`, with a name: its path or else its input's position.

    A folder is replaced by its images, which `choose` may sort and thin out, and a file by its pages.
    """
    for position, item in enumerate(inputs):
        if isinstance(item, str | os.PathLike):
            paths = iter(choose(os.fspath(item), images.find_images(os.fspath(item))) if os.path.isdir(item) else ())
            for path in itertools.chain([next(paths, os.fspath(item))], paths):
                yield from ((path, page) for page in _split_pages(path))
        else:
            yield from ((position, page) for page in (_split_pages(item) if is_file_content(item) else [item]))


def page_field(item: Any) -> Row:
    """Return the field `page` for a page of a file that has several."""
    return {"page": item.position + 1} if isinstance(item, _Page) and len(item.file) > 1 else {}


def open_image(item: Any, rules: images.ImageRules = images.DEFAULT_RULES) -> Image.Image:
    """Return one picture as an upright 8-bit image, or raise `BadInputError`."""
    if isinstance(item, str | os.PathLike) or is_file_content(item):
        item = _split_pages(item)[0]
    if isinstance(item, BadInputError):
        raise item
    if isinstance(item, _Page):
        return item.file.decode(item.position, rules)
    if isinstance(item, np.ndarray):
        if item.dtype != np.uint8 or not (item.ndim == 2 or (item.ndim == 3 and item.shape[2] in (3, 4))):
            raise InputError(f"An array must be uint8 [h, w], [h, w, 3] or [h, w, 4], not {item.dtype} {item.shape}.")
        item = Image.fromarray(item)
    if not isinstance(item, Image.Image):
        kind = type(item).__name__
        raise InputError(f"An input must be a path, bytes, an open file, a Pillow image or a NumPy array, not {kind}.")
    if not item.width * item.height:
        raise BadInputError("has no pixels")
    with _LAZY_IMAGES:
        return images.to_display_image(item, rules)


def _split_pages(file: Any) -> list[_Page | BadInputError]:
    """A fault takes the place of the pages, so that it reaches the input's row."""
    if not is_file_content(file) and os.path.isdir(file) and os.access(file, os.R_OK):
        return [BadInputError("is a folder with no images in it")]
    try:
        content = read_content(file) if is_file_content(file) else images.read_file(file)
    except BadInputError as error:
        return [error]
    pictures = images.ImageFile(content)
    if len(pictures) > images.MAX_PAGES:
        return [BadInputError(f"has more than {images.MAX_PAGES:,} pages, the most that jtrain reads; split it")]
    return [_Page(pictures, position) for position in range(len(pictures))]
