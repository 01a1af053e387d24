"""Where a question's image comes from: an array, image files, or an HDF5 file that is read one row at a time."""

import abc
import functools
import logging
import os
import re
import shutil
import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import h5py
import numpy as np
from jaxtyping import UInt8
from PIL import Image

from jtrain.data import cache, images, text
from jtrain.data.handles import Reopens, open_hdf5
from jtrain.errors import InputError
from jtrain.recipes.clevr.questions import ABSENT, Questions

logger = logging.getLogger(__name__)

NAMES, DONE = "image_filenames", "rows_done"
"""What `jtrain features` adds to the original's layout: a data set, and an attribute while it is at work."""


class View(NamedTuple):
    """What a model takes as an image."""

    from_pixels: bool
    shape: tuple[int, ...]

    def check(self, shape: tuple[int, ...], origin: str) -> None:
        if shape != self.shape:
            given, wanted = (f"{c} x {h} x {w}" for h, w, c in (shape, self.shape))
            raise InputError(f"{origin}: these are {given}, but the model takes {wanted}.")


class Store(abc.ABC):
    shape: tuple[int, ...]
    """Height, width and channels."""

    @abc.abstractmethod
    def read(self, image: int) -> np.ndarray: ...

    def photo(self, image: int) -> Image.Image | None:
        return Image.fromarray(self.read(image))


class ArrayStore(Store):
    def __init__(self, pixels: UInt8[np.ndarray, "n h w 3"]) -> None:
        self._pixels, self.shape = pixels, pixels.shape[1:]

    def read(self, image: int) -> np.ndarray:
        return self._pixels[image]


class FileStore(Store):
    def __init__(self, files: Mapping[int, str], size: Sequence[int]) -> None:
        self.files, self.shape = files, (*size, 3)

    def read(self, image: int) -> np.ndarray:
        return resize(self.photo(image), self.shape[:2])

    def photo(self, image: int) -> Image.Image:
        try:
            return images.decode(images.read_file(self.files[image]))
        except images.ImageError as error:
            raise InputError(f"{self.files[image]} {error}.") from None


class FeatureStore(Store, Reopens):
    handle = "_features"

    def __init__(self, file: str, photos: Store | None = None) -> None:
        self._file, self._photos = file, photos
        with open_hdf5(file) as opened:
            features = opened.get("features")
            if not (isinstance(features, h5py.Dataset) and features.ndim == 4):
                raise InputError(f"{file} needs a data set `features` of [images, channels, height, width].")
            if DONE in opened.attrs:
                raise InputError(f"{file} is not finished. Run the same `jtrain features` command again.")
            self._count, self.shape = len(features), (*features.shape[2:], features.shape[1])
            self._names: list[str] = list(opened[NAMES].asstr()[()]) if NAMES in opened else []

    @functools.cached_property
    def _features(self) -> h5py.Dataset:
        return open_hdf5(self._file)["features"]

    def read(self, image: int) -> np.ndarray:
        return np.moveaxis(self._features[image], 0, -1).astype(np.float32, order="C")

    def photo(self, image: int) -> Image.Image | None:
        return self._photos.photo(image) if self._photos else None

    def check(self, questions: Questions) -> None:
        """Refuse questions that can be seen to be about other images. The original's files hold no names to compare."""
        mismatch = f"{questions.origin} and {self._file} do not belong together"
        used = np.unique(questions.images).tolist()
        if used[-1] >= self._count:
            raise InputError(
                f"{mismatch}: the first asks about image {used[-1]:,}, and the second has {self._count:,}."
            )
        for image in used if self._names else ():
            held, asked = self._names[image], os.path.basename(questions.image_names.get(image, ""))
            if not held or (asked and text.normalise(asked) != text.normalise(held)):
                raise InputError(
                    f"{mismatch}: image {image} is {asked or 'asked about'} there, but {held or 'absent'} here."
                )
        if not self._names and used[-1] + 1 == len(used) < self._count:
            logger.warning(
                "%s asks about the first %d of the %d images in %s. Are they of the same split?",
                *(questions.origin, len(used), self._count, self._file),
            )


def resize(image: Image.Image, size: Sequence[int]) -> UInt8[np.ndarray, "h w 3"]:
    return np.asarray(image.convert("RGB").resize((size[1], size[0]), Image.Resampling.BICUBIC))


def number_in(name: str) -> int | None:
    match = re.search(r"(?<!\d)(\d{1,7})\.\w+$", name)
    return int(match[1]) if match else None


def number_images(folder: str) -> dict[int, str]:
    """Return a folder's images by the number that ends each name, as in CLEVR_val_000010.png."""
    files: dict[int, str] = {}
    for path in images.find_images(folder) if os.path.isdir(folder) else ():
        if (number := number_in(path)) is None:
            raise InputError(f"{path} must end in its image's index, as CLEVR_val_000010.png does.")
        if files.setdefault(number, path) != path:
            raise InputError(f"{path} and {files[number]} have the same index. Name one split's folder.")
    if not files:
        raise InputError(f"{folder} is not a folder with images in it.")
    return files


def find_files(questions: Questions, folder: str) -> dict[int, str]:
    """Return the file of each image that is asked about: by its name or, failing one, by its number."""
    used, names = np.unique(questions.images).tolist(), questions.image_names
    if all(image in names for image in used):
        below = {text.normalise(os.path.basename(path)): path for path in images.find_images(folder)}
        direct = {image: text.resolve_path(names[image], folder) for image in used}
        files = {
            image: path if os.path.isfile(path) else below.get(text.normalise(names[image]), "")
            for image, path in direct.items()
        }
    else:
        numbered = number_images(folder)
        files = {image: numbered.get(image, "") for image in used}
    if missing := [image for image in used if not files[image]]:
        raise InputError(
            f"{folder} lacks {len(missing):,} of the {len(used):,} images that {questions.origin} asks about, such as "
            f"{names.get(missing[0], f'number {missing[0]}')}."
        )
    return files


def check_indices(questions: Questions) -> None:
    if questions.images.min() <= ABSENT:
        raise InputError(
            f"{questions.origin}, question {questions.numbers[questions.images.argmin()]}: it has no image_index."
        )


def local_copy(file: str, folder: str) -> str:
    """Copy a file to a faster disk, once for each version of it. Runs that share the folder share the copy."""
    copy = os.path.join(folder, f"{cache.file_stamp(file):016x}-{os.path.basename(file)}")
    if not os.path.exists(copy):
        logger.info("Copying %s to %s.", file, copy)
        partial = f"{copy}.{uuid.uuid4().hex}"
        try:
            os.makedirs(folder, exist_ok=True)
            os.replace(shutil.copyfile(file, partial), copy)
        except OSError as error:
            raise InputError(f"{file} cannot be copied to data.local_copy, {folder} ({error.strerror}).") from None
        finally:
            if os.path.exists(partial):
                os.remove(partial)
    return copy
