"""The sets that a trained model may be scored on, and how far they overlap with what it has seen."""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jtrain.config.exporting import had_path, was_trained_on_demo
from jtrain.config.loading import resolve_config
from jtrain.config.resolved import ResolvedConfig
from jtrain.contract import checks
from jtrain.contract.recipe import Recipe
from jtrain.data.dataset import DEMO
from jtrain.data.source import Source
from jtrain.data.splits import Split, warn_of_overlap
from jtrain.errors import InputError
from jtrain.evaluation.evaluator import Overlaps
from jtrain.schema.keys import Role, flatten
from jtrain.storage.run_folder import RunRecord

logger = logging.getLogger(__name__)

_NAME_SOME = "Name the data to score with --config.data.valid."


class Scored(NamedTuple):
    """The sets to score by name, with the recipe that has read them."""

    recipe: Recipe
    sources: Mapping[str, Source]
    overlaps: Overlaps


class _Seen(NamedTuple):
    """Rows that the config names as the model's training or validation data."""

    split: Split
    is_as_stored: bool
    """Whether they have the fingerprint that training stored."""


class ScoredSets:
    """Reads the data that `config` names, and checks it against the `record` of the model's training."""

    def __init__(self, config: ResolvedConfig, record: RunRecord, recipe: Recipe) -> None:
        self._config, self._record, self._recipe = config, record, recipe
        self._data = config.settings.data
        self._stored = flatten(record.config)

    def validation(self) -> Scored:
        """Return the validation sets, unless their scores would mislead."""
        self._require_validation_paths()
        sources = self._read_validation()
        return Scored(self._recipe, sources, self.overlaps_with(sources, is_test=False))

    def test(self) -> Scored:
        """Return the test set."""
        recipe = self._recipe
        if not (self._data.test or (recipe.has_demo_test and self._may_score_demo)):
            raise InputError("This run has no test data. Name some with --config.data.test.")
        source = recipe.test_data()
        if source is None:
            recipe, source = self._test_as_validation()
        return Scored(recipe, {"test": source}, self.overlaps_with({"test": source}, is_test=True))

    def overlaps_with(self, sources: Mapping[str, Source], is_test: bool) -> dict[str, dict[str, int]]:
        """Count the rows of each set that the model was trained on and, in a test set, that chose its checkpoint."""
        overlaps = {}
        for name, source in sources.items():
            split = source.as_split()
            if split is None:
                continue
            overlaps[name] = self._count_overlap("overlap", self._training, split)
            if is_test and (self._data.train or self._data.valid):
                overlaps[name] |= self._count_overlap("valid_overlap", self._first_validation, split)
        return overlaps

    def _require_validation_paths(self) -> None:
        if not self._recipe.has_demo_data:
            self._require_paths(self._paths_to_validation())
        elif not (self._data.train or self._data.valid):
            self._require_paths(["data.valid"])
            self._require_paths(["data.train"])
            generates_from_files = self._recipe.generates_data and self._config.training_paths
            if not (self._may_score_demo or generates_from_files):
                raise InputError(f"This model names no data, and is not known to be trained on {DEMO}. {_NAME_SOME}")

    def _read_validation(self) -> Mapping[str, Source]:
        sources = self._recipe.validation_data()
        if not sources:
            raise InputError(f"This run has no validation data. {_NAME_SOME}")
        is_held_out = self._data.train and not self._data.valid and "valid" in sources
        if is_held_out and sources["valid"].as_split() is not None:
            self._check_held_out(sources["valid"])
        # If the user has named other data, a change is no surprise.
        if all(self._config.values[name] == self._stored.get(name) for name in self._paths_to_validation()):
            for name, source in sources.items():
                if name in self._record.data and not self._is_as_stored(name, source):
                    logger.warning("The %s data has changed since training.", name)
        return sources

    def _check_held_out(self, source: Source) -> None:
        """The held-out rows are unseen if they are the same as in training, or if the rest of the rows are."""
        if not self._record.data or self._is_as_stored("valid", source):
            return
        if self._training is None or not self._training.is_as_stored:
            raise InputError(
                "The rows that are held out of data.train have changed since training, so the model may have been "
                "trained on some of them. Put the data back as it was, or name other data with --config.data.valid."
            )

    def _count_overlap(self, metric: str, seen: _Seen | None, scored: Split) -> dict[str, int]:
        """Return the metric that counts the scored rows which have been seen, or nothing if that is unknown."""
        if seen is not None:
            count = warn_of_overlap(seen.split, scored)
            if count or seen.is_as_stored:  # Finding none in other data proves nothing.
                return {metric: count}
        if not self._may_score_demo:
            logger.info("The metric %s is left out, since the data that the model has seen is not at hand.", metric)
        return {}

    def _test_as_validation(self) -> tuple[Recipe, Source]:
        """Read the test set with a copy of the recipe that is given `data.test` as its `data.valid`."""
        recipe = self._recipe
        self._require_paths(recipe.validation_path_keys)
        copy = resolve_config(self._config, {"data.valid": self._data.test}).create_recipe(recipe.assets)
        can_read_validation = not self._missing_paths(self._paths_to_validation())
        source = checks.checked_test_source(recipe, copy, can_read_validation)
        for name in recipe.validation_path_keys:
            if self._config.values[name] and self._config.values[name] == self._stored.get(name):
                logger.warning("%s still names validation data. If the test set needs its own, override it.", name)
        return copy, source

    def _paths_to_validation(self) -> list[str]:
        """Return the keys that the validation data is read from. Without `data.valid`, it is part of the training's."""
        training = self._config.with_role(Role.TRAINING_DATA)
        paths = [name for name in self._config.with_role(Role.PATH) if not name.startswith("data.test")]
        if self._data.valid or "data.valid" in self._record.left_out:
            return [name for name in paths if name not in training]
        return paths

    def _missing_paths(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._record.left_out and not self._config.values[name]]

    def _require_paths(self, names: Iterable[str]) -> None:
        missing = self._missing_paths(names)
        if not missing:
            return
        flags = " and ".join(f"--config.{name}" for name in missing)
        instead = ", or other data with --config.data.valid" if "data.train" in missing else ""
        raise InputError(f"An export stores no paths. Name the data with {flags}{instead}.")

    def _is_as_stored(self, name: str, source: Source) -> bool:
        stored = self._record.data.get(name)
        return stored is not None and self._record.rules.matches_fingerprint(source, stored)

    def _seen(self, name: str, source: Source) -> _Seen | None:
        split = source.as_split()
        return None if split is None else _Seen(split, self._is_as_stored(name, source))

    @property
    def _may_score_demo(self) -> bool:
        return was_trained_on_demo(self._config, self._record) and not self._config.training_paths

    @functools.cached_property
    def _as_trained(self) -> Recipe:
        """The recipe with training's own splits. Naming `data.valid` now must not make held-out rows training rows."""
        recipe = self._recipe
        if self._data.valid and had_path(self._record, "data.train") and not had_path(self._record, "data.valid"):
            keys = {name: value for name, value in self._stored.items() if name.startswith("data.valid")}
            recipe = resolve_config(self._config, keys).create_recipe(recipe.assets, rules=self._record.rules)
        return recipe

    @functools.cached_property
    def _training(self) -> _Seen | None:
        """The training data, or None if it cannot be read, which must not stop the scoring of other data."""
        if not self._data.train:
            return None
        try:
            # Most sources are just their split. Making one may take hours, as when it extracts features.
            split = self._as_trained.training_split()
            if split is not None and split.fingerprint() == self._record.data.get("train"):
                return _Seen(split, is_as_stored=True)
            return self._seen("train", self._as_trained.training_data())
        except (InputError, OSError):
            return None

    @property
    def _first_validation(self) -> _Seen | None:
        try:
            # Without `data.train`, the rows that were held out of it cannot be read.
            recipe = self._as_trained if self._data.train else self._recipe
            source = recipe.validation_data().get("valid")
            return None if source is None else self._seen("valid", source)
        except (InputError, OSError):
            return None
