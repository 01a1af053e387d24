"""From a config to checked sets of images."""

import dataclasses
import functools
import logging
import os
import zlib

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from jtrain.data import records
from jtrain.data.problems import report_problems
from jtrain.data.splits import is_held_out
from jtrain.errors import InputError
from jtrain.recipes.classify.classes import ClassFolders, TfdsClasses
from jtrain.recipes.classify.demo import DemoImages
from jtrain.recipes.classify.labelled import Labelled, Tasks
from jtrain.recipes.classify.table import Table

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Selection:
    images: Labelled
    rows: Int[np.ndarray, " n"]

    def patients(self) -> set[str]:
        return {self.images.patients[row] for row in self.rows} - {""} if self.images.patients else set()


class ImageSets:
    """A set is read when first needed, so `eval` works without the training data. `settled` are a saved run's tasks."""

    def __init__(self, config: ConfigDict, settled: Tasks | None) -> None:
        self._data, self._settled = config.data, settled
        self._training: Selection | None = None

    @property
    def tasks(self) -> Tasks:
        if self._settled is None and not self._data.train and self._data.tasks:
            return Tasks(list(self._data.tasks), exclusive=False)  # All that `import` has to go by.
        return self._settled or self._whole_training.images.tasks

    def training(self) -> Selection:
        whole = self._whole_training
        self._training = Selection(whole.images, np.setdiff1d(whole.rows, self._set_aside))
        return self._training

    def validation(self) -> dict[str, Selection]:
        data = self._data
        if data.valid or not data.train:
            sets = {"valid": self._read("valid", self.tasks)}
        else:
            sets = {"valid": Selection(self._whole_training.images, self._set_aside)} if len(self._set_aside) else {}
        if has_dense_set(data):
            sets["dense"] = self._read("dense", self.tasks)
        if not (data.train or data.valid or self._training):
            logger.info("data.valid is not set, so these scores are on built-in demo data.")
        if self._training and data.train:
            for selection in sets.values():
                _report_overlap(self._training, selection)
        return sets

    @functools.cached_property
    def _whole_training(self) -> Selection:
        return self._read("train", self._settled)

    @functools.cached_property
    def _set_aside(self) -> Int[np.ndarray, " n"]:
        """Whole patients or studies, chosen by a checksum, so that neither the seed nor the rows' order matters."""
        if self._data.valid or not self._data.train or not self._data.valid_share:
            return np.zeros(0, int)
        images, rows = self._whole_training.images, self._whole_training.rows
        groups = images.patients or images.studies or [""] * len(images.names)
        keys = np.array([zlib.crc32(groups[row].encode()) or images.checksums[row] for row in rows])
        held = rows[is_held_out(keys, self._data.valid_share)]
        logger.info("data.valid is not set, so %d of the %d images are set aside for it.", len(held), len(rows))
        return held

    def _read(self, split: str, tasks: Tasks | None) -> Selection:
        images = self._open(split, tasks)
        report_problems(images.problems, self._data.skip_bad_rows)
        rows = np.setdiff1d(np.arange(len(images.names)), [problem.row for problem in images.problems])
        if not len(rows):
            raise InputError(f"{images.origin} has no usable row. Are its paths relative to it, or to data.root?")
        if tasks and tasks.exclusive != images.tasks.exclusive:
            raise InputError(f"One of {images.origin} and the training data has classes, and the other has findings.")
        return Selection(images, rows)

    def _open(self, split: str, tasks: Tasks | None) -> Labelled:
        data, address = self._data, self._data[split]
        known = tasks.names if tasks else data.tasks
        if address is None:
            return DemoImages(split, data.demo_examples, known, data.votes)
        if not (address.startswith(records.PREFIX) or os.path.isdir(address)):
            where = data.train_where if split == "train" else data.valid_where
            return Table(address, data, where, known, tasks.exclusive if tasks else None)
        if data.votes:
            raise InputError(f"data.votes names a column, but {address} is not a CSV file.")
        return ClassFolders(address, known) if os.path.isdir(address) else TfdsClasses(address, data.root, known)


def has_dense_set(data: ConfigDict) -> bool:
    return bool(data.dense or (data.votes and not data.train and not data.valid))


def _report_overlap(training: Selection, validation: Selection) -> None:
    origin = validation.images.origin
    if shared := sorted(training.patients() & validation.patients()):
        listed = ", ".join(shared[:5]) + ", ..." * (len(shared) > 5)
        logger.warning(
            "%d patients of %s are in the training data too, which flatters the scores: %s", len(shared), origin, listed
        )
        return
    is_copy = np.isin(validation.images.checksums[validation.rows], training.images.checksums[training.rows])
    if is_copy.any():
        first = validation.images.names[validation.rows[is_copy][0]]
        logger.warning(
            "%d images of %s have the checksums of training images, such as %s.", is_copy.sum(), origin, first
        )
