"""From a config to checked sets of questions, each with its images."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence

import numpy as np
from ml_collections import ConfigDict

from jtrain.data import text
from jtrain.data.splits import is_held_out
from jtrain.errors import InputError
from jtrain.recipes.clevr import demo, stores
from jtrain.recipes.clevr.extraction import Extractor
from jtrain.recipes.clevr.letters import Letters, read_letters
from jtrain.recipes.clevr.masks import LabelMasks, Masks, SceneMasks, StoredMasks, usual_scenes
from jtrain.recipes.clevr.questions import ABSENT, HDF5, Questions, read_questions
from jtrain.recipes.clevr.tokens import read_vocabularies

logger = logging.getLogger(__name__)

Listed = Mapping[str, Sequence[str]]


class QuestionSets:
    """A set is read when first needed, so `eval` works without the training data, and a generator without images."""

    def __init__(self, config: ConfigDict, own_vocabularies: Listed) -> None:
        self._config, self._data, self._own_vocabularies = config, config.data, own_vocabularies
        self.extractor = Extractor(config.features)
        self.whole = functools.cache(self._read)
        self.store = functools.cache(self._open_store)

    def training(self) -> Questions:
        whole = self.whole("train")
        return self._narrow(whole.select(np.flatnonzero(~self._is_set_aside)), self._data.first)

    @property
    def validation_split(self) -> str:
        return "train" if self._data.train and not self._data.valid else "valid"

    def validation(self) -> Questions | None:
        questions = self.whole(self.validation_split)
        if self.validation_split == "train":
            questions = questions.select(np.flatnonzero(self._is_set_aside))
        return self._narrow(questions, self._data.valid_first) if len(questions) else None

    def vocabulary_file(self, questions_file: str | None) -> Listed:
        """Return what data.vocabulary holds or else, for questions in HDF5, a vocab.json beside them."""
        file = self._data.vocabulary
        if not file and questions_file and questions_file.lower().endswith(HDF5):
            beside = os.path.join(os.path.dirname(questions_file), "vocab.json")
            file = beside if os.path.isfile(beside) else None
        return read_vocabularies(text.read_json(file), file) if file else {}

    def read_file(self, file: str) -> Questions:
        return read_questions(file, lambda: self.vocabulary_file(file) or self._own_vocabularies)

    def address(self, split: str) -> str | None:
        """Name a split's images or features. Demo data has no address."""
        data = self._data
        if not data[split]:
            return None
        if split == "train" or not (data.train or data.valid_images):
            found = data.images or data.root or usual_address(data[split])
        else:
            # One folder can serve two splits, whose files have names. One file of features cannot.
            is_shared = os.path.isdir(data.images or "") or data.valid == data.train
            found = data.valid_images or usual_address(data.valid) or (is_shared and data.images) or data.root
        if not found:
            key = "data.images" if split == "train" else "data.valid_images"
            raise InputError(f"Where are the images of {data[split]}? Name their folder or features' file in {key}.")
        return found

    def open_images(self, questions: Questions, address: str, from_pixels: bool) -> stores.Store:
        stores.check_indices(questions)
        if address.lower().endswith(HDF5):
            if from_pixels:
                raise InputError(f"{address} holds features, but this model reads pixels. Name a folder of images.")
            store = stores.FeatureStore(address)
            store.check(questions)
            return (
                stores.FeatureStore(stores.local_copy(address, self._data.local_copy))
                if self._data.local_copy
                else store
            )
        if not os.path.isdir(address):
            raise InputError(f"{address} is neither a folder of images nor an .h5 file of features.")
        files = stores.FileStore(stores.find_files(questions, address), self._config.model.pixels.size)
        return files if from_pixels else stores.FeatureStore(self.extractor.cached(files.files), files)

    def masks(self, questions: Questions, name: str) -> Masks:
        split, size = self._split(name), self._config.model.mask.size
        if not (file := self._data[split]):
            return LabelMasks(demo.demo_labels(split, self.demo_count(split), size))
        if file.lower().endswith(HDF5):
            return StoredMasks(questions, size)
        scenes = self._companion("scenes", split, usual_scenes(file))
        return SceneMasks(questions, scenes, self._data.scene_size, size)

    def letters(self, questions: Questions, name: str) -> Letters:
        if self._data[split := self._split(name)]:
            found = read_letters(file := self._companion("tokens", split))
            found.check(questions.images.max(), file)
        else:
            found = demo.demo_letters(split, self.demo_count(split))
        return found.shuffled() if self._data.shuffle_tokens else found

    def _companion(self, kind: str, split: str, usual: str | None = None) -> str:
        """Name the file of scenes or of tokens that goes with a split. One split's is no use to another."""
        data, key = self._data, kind if split == "train" else f"valid_{kind}"
        if not (file := data[key] or (data.train in (None, data.valid) and data[kind]) or usual):
            raise InputError(f"Where are the {kind} of {data[split]}? Name their JSON file in data.{key}.")
        return file

    def _split(self, name: str) -> str:
        return "train" if name == "train" else self.validation_split

    def demo_count(self, split: str) -> int:
        return self._data.demo_examples if split == "train" else min(self._data.demo_examples, demo.VALIDATION_SCENES)

    def _open_store(self, name: str, from_pixels: bool) -> stores.Store:
        if address := self.address(split := self._split(name)):
            questions = self.training() if name == "train" else self.validation()
            assert questions is not None
            return self.open_images(questions, address, from_pixels)
        if not from_pixels:
            raise InputError(f"This model reads ResNet features, which the built-in data lacks. Name data.{split}.")
        return stores.ArrayStore(demo.demo_images(split, self.demo_count(split), self._config.model.pixels.size))

    def _read(self, split: str) -> Questions:
        file = self._data[split]
        return (
            self.read_file(file)
            if file
            else demo.demo_questions(split, self.demo_count(split), self._config.model.task)
        )

    @functools.cached_property
    def _is_set_aside(self) -> np.ndarray:
        """The last images' questions, so that no image is in both sets and the first n questions stay the same."""
        whole = self.whole("train")
        groups = whole.numbers if whole.images.min() <= ABSENT else whole.images
        if self.validation_split == "valid":
            return np.zeros(len(whole), bool)
        if not (held := is_held_out(-groups.astype(np.int64), self._data.valid_share)).any():
            return held
        logger.info("data.valid is not set, so %d of the %d questions are set aside for it.", held.sum(), len(held))
        return held

    def _narrow(self, questions: Questions, first: int | None) -> Questions:
        rows = np.arange(len(questions))
        if file := self._data.families:
            families = text.read_json(file)
            if not (isinstance(families, list) and all(type(family) is int for family in families)):
                raise InputError(f"{file} must hold a list of question families' numbers, such as [0, 1, 5].")
            if not len(rows := rows[np.isin(questions.families, families)]):
                raise InputError(f"No question of {questions.origin} has a question_family_index that {file} lists.")
        return questions.select(rows[:first])


def usual_address(questions_file: str) -> str | None:
    """Look where the original's guide puts a split's features, and where CLEVR's archive has its images."""
    folder, name = os.path.split(os.path.abspath(questions_file))
    splits = [split for split in ("train", "val", "test") if split in name.replace(".", "_").split("_")]
    places = [
        place
        for split in splits
        for place in (
            f"{folder}/{split}_features.h5",
            f"{folder}/images/{split}",
            f"{os.path.dirname(folder)}/images/{split}",
        )
    ]
    return next(filter(os.path.exists, places), None)
