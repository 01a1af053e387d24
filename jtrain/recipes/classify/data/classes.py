"""Data sets with one class for each image: a folder for each class, or a TFDS data set."""

import os
from collections.abc import Sequence

import numpy as np

from jtrain.data import cache
from jtrain.data.bad_rows import BadRow
from jtrain.data.formats import images, text
from jtrain.data.formats.records import TfdsSplit
from jtrain.data.image_loader import ImageLoader, ImageScan
from jtrain.errors import InputError
from jtrain.recipes.classify.data.dataset import LabelledImages

_SPLIT_NAMES = {"train", "training"}, {"val", "valid", "validation", "test", "testing"}


class ClassFolders(LabelledImages):
    """The images at any depth below `folder/CLASS`. `known` lists the classes, unless they are yet to be found."""

    def __init__(self, folder: str, known: Sequence[str], loader: ImageLoader) -> None:
        self.origin, self.names = folder, list(images.find_images(folder))
        parts = [os.path.relpath(path, folder).split(os.sep) for path in self.names]
        classes = [text.normalise(part[0]) if len(part) > 1 else "" for part in parts]
        if not any(classes):
            raise InputError(f"{folder} needs a folder of images for each class. For other labels, name a CSV file.")
        if all(names.intersection(map(str.lower, classes)) for names in _SPLIT_NAMES):
            raise InputError(f"{folder} holds splits, not classes. Pass its folders as data.train and data.valid.")
        self.set_classes(classes, known)
        self.scan, errors = loader.scan_files(self.names, folder)
        self.add_bad_rows(errors)

    def bad_row(self, row: int, cause: str) -> BadRow:
        return BadRow(self.names[row], 0, cause, row)


class TfdsClasses(LabelledImages):
    """A TFDS split with the features `image` and `label`. Unless `known` lists classes, they are those of `label`."""

    def __init__(self, address: str, data_dir: str | None, known: Sequence[str], loader: ImageLoader) -> None:
        self.origin, self._split = address, TfdsSplit(address, data_dir)
        found = self._split.class_names("label")
        if not found or not len(self._split) or not isinstance(self._split[0].get("image"), bytes):
            raise InputError(f"{address} needs the features image and label, the second a ClassLabel.")
        self.names = [self.place(row) for row in range(len(self._split))]
        entry = cache.cached(f"classes {address} {data_dir}", lambda: self._scan_records(loader), self._split.stamp())
        self.scan = ImageScan(*(entry[field] for field in ImageScan._fields))
        self.set_classes([found[x] if 0 <= x < len(found) else "" for x in entry["labels"].tolist()], known or found)
        self.add_bad_rows(dict(entry["errors"]), "the image")

    def content(self, row: int) -> bytes:
        return self._split[row].get("image", b"")

    def _scan_records(self, loader: ImageLoader) -> cache.Entry:
        labels = np.array([self._split[row].get("label", -1) for row in range(len(self))])
        stamps = np.arange(len(self), dtype=np.uint64) ^ np.uint64(cache.digest(self._split.stamp()))
        scan, errors = loader.scan(len(self), self.content, self.origin, stamps)
        return scan._asdict() | {"labels": labels, "errors": list(errors.items())}
