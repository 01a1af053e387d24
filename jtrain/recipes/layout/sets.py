"""From a config to scenes for training and validation."""

import functools
import itertools
import logging
import zlib
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from jtrain.data.splits import is_held_out
from jtrain.recipes.layout import demo
from jtrain.recipes.layout.coco import CocoFiles
from jtrain.recipes.layout.scenes import Scene

logger = logging.getLogger(__name__)


class SceneSets:
    """A set is read when first needed, so that `eval` works without the training data, and `predict` without any."""

    def __init__(self, data: ConfigDict) -> None:
        self._data = data
        self._split = functools.cache(self._split_training_file)

    def categories(self) -> list[str]:
        return list(dict.fromkeys(self._files.categories.values())) if self._data.train else demo.COCO_CATEGORIES

    def training(self, categories: Sequence[str]) -> list[Scene]:
        return self._split(tuple(categories))[0]

    def validation(self, categories: Sequence[str]) -> list[Scene]:
        data = self._data
        if data.valid:
            files = CocoFiles(data.valid, data.valid_instances, "data.valid_instances")
            return files.scenes(categories, data.min_area, data.skip_bad_rows)
        if data.train:
            return self._split(tuple(categories))[1]
        logger.info("data.valid is not set, so scores are on built-in demo data.")
        return demo.demo_scenes("valid", data.demo_examples)

    @functools.cached_property
    def _files(self) -> CocoFiles:
        return CocoFiles(self._data.train, self._data.instances, "data.instances")

    def _split_training_file(self, categories: Sequence[str]) -> tuple[list[Scene], list[Scene]]:
        """Whole images are held out, by their ids, so that neither the seed nor the file's order matters."""
        data = self._data
        if not data.train:
            return demo.demo_scenes("train", data.demo_examples), []
        scenes = self._files.scenes(categories, data.min_area, data.skip_bad_rows)
        del self._files  # The parsed JSON of a large set takes gigabytes.
        keys = np.array([zlib.crc32(str(scene.image_id).encode()) for scene in scenes])
        held = is_held_out(keys, 0 if data.valid else data.valid_share)
        return [*itertools.compress(scenes, ~held)], [*itertools.compress(scenes, held)]
