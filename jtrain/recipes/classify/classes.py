"""Images that are sorted by class: a folder for each, or a TFDS data set."""

import os
from collections.abc import Sequence

import numpy as np

from jtrain.data import cache, images, text
from jtrain.data.image_scan import scan_files, scan_images
from jtrain.data.problems import Problem
from jtrain.data.records import Split
from jtrain.errors import InputError
from jtrain.recipes.classify.labelled import Labelled

_SPLITS = {"train", "training"}, {"val", "valid", "validation", "test", "testing"}


class ClassFolders(Labelled):
    def __init__(self, folder: str, known: Sequence[str]) -> None:
        self.origin, self.names = folder, list(images.find_images(folder))
        parts = [os.path.relpath(path, folder).split(os.sep) for path in self.names]
        if all(len(part) == 1 for part in parts):
            raise InputError(f"{folder} needs a folder of images for each class. For other labels, name a CSV file.")
        classes = [text.normalise(part[0]) if len(part) > 1 else "" for part in parts]
        found = sorted(set(classes) - {""})
        if all({name.lower() for name in found} & side for side in _SPLITS):
            raise InputError(
                f"{folder} holds splits, not classes. Give each of its folders to data.train or data.valid."
            )
        _, self.checksums, errors = scan_files(self.names, folder)
        for row in self.set_classes(classes, known, found):
            errors[row] = f"is of the unknown class {classes[row]!r}" if classes[row] else "is in no class's folder"
        self.problems = [Problem(self.names[row], 0, f"it {cause}", row) for row, cause in errors.items()]

    def content(self, row: int) -> bytes:
        return images.read_file(self.names[row])


class TfdsClasses(Labelled):
    def __init__(self, address: str, data_dir: str | None, known: Sequence[str]) -> None:
        self.origin, self._split = address, Split(address, data_dir)
        found = self._split.class_names("label")
        if not found or not len(self._split) or not isinstance(self._split[0].get("image"), bytes):
            raise InputError(f"{address} needs the features image and label, the second a ClassLabel.")
        key = f"class records 1: {self._split.stamp()}"
        if (scan := cache.read_scan(key)) is None:
            cache.write_scan(key, scan := self._scan())
        self.checksums, self.names = scan["checksums"], [f"{address}:{row + 1}" for row in range(len(self._split))]
        errors = dict(zip(scan["bad_rows"].tolist(), scan["causes"].tolist(), strict=True))
        classes = [found[number] if 0 <= number < len(found) else "" for number in scan["numbers"].tolist()]
        for row in self.set_classes(classes, known, found):
            errors[row] = f"is of the unknown class {classes[row]!r}" if classes[row] else "has no label"
        self.problems = [Problem(address, row + 1, f"the image {cause}", row) for row, cause in errors.items()]

    def content(self, row: int) -> bytes:
        return self._split[row]["image"]

    def _scan(self) -> dict[str, np.ndarray]:
        numbers = np.zeros(len(self._split), int)

        def read(row: int) -> bytes:
            record = self._split[row]
            numbers[row] = record.get("label", -1)
            return record.get("image", b"")

        _, checksums, errors = scan_images(range(len(numbers)), len(numbers), read, self.origin)
        faults = {"bad_rows": np.array(list(errors), int), "causes": np.array(list(errors.values()), str)}
        return {"numbers": numbers, "checksums": checksums, **faults}
