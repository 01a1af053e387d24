"""The base of the built-in recipes, which adds a typed config and the shared data layer to `Recipe`."""

import abc
import copy
import functools
from collections.abc import Iterable, Mapping
from typing import ClassVar, Generic, Self, TypeVar

from ml_collections import ConfigDict

from jtrain.contract.recipe import Assets, Outputs, Recipe
from jtrain.data.formats.images import ImageRules
from jtrain.data.source import Example
from jtrain.data.splits import DatasetT, Split, Splits, SplitSource
from jtrain.data.versions import DataVersions
from jtrain.schema.core import Config, SplitConfig
from jtrain.schema.keys import build_section, flatten
from jtrain.storage.weights import Weights

ConfigT = TypeVar("ConfigT", bound=Config)
SourceT = TypeVar("SourceT", bound=SplitSource)


class DatasetRecipe(Recipe[SourceT], Generic[ConfigT, DatasetT, SourceT]):
    """A recipe that says how to read its data, and leaves the choice of splits to `jtrain.data.splits`.

    A subclass defines `read_dataset`, `demo_dataset` and `make_source`, in place of `training_data` and
    `validation_data`.

    Attributes:
        settings: The config, as an instance of `schema`. Use it in place of `config`, so that mypy checks each key.
        splits: The training and validation splits, each read when first needed.
    """

    schema: type[ConfigT]
    """The recipe's config keys. Its `data` section extends `SplitConfig`."""

    versions = DataVersions()
    """The core sets this from the run's record, so that a run goes on reading its data as it began to."""

    host_keys: ClassVar[tuple[str, ...]] = ()
    """Prefixes of keys that only `predict` reads, anew at each call. Changing one recompiles nothing."""

    @abc.abstractmethod
    def read_dataset(self, name: str, path: str) -> DatasetT:
        """Read `path`, which the key `data.NAME` holds.

        It must not use `assets`, since `fit_assets` reads the data. It may use `_assets`, which are a saved run's or
        else None, and `_inherited`, which are those of a warm start.
        """

    @abc.abstractmethod
    def demo_dataset(self, name: str) -> DatasetT:
        """Make the data set that stands in for `data.NAME` when that is not set."""

    @abc.abstractmethod
    def make_source(self, split: Split[DatasetT]) -> SourceT:
        """Turn a split into padded examples. Only the split named `train` is augmented."""

    @property
    def has_demo_test(self) -> bool:
        """Whether `demo_dataset` can make a test set, for a run that is trained on demo data."""
        return False

    @property
    def generates_data(self) -> bool:
        """Whether the config asks for generated data, such as rendered text, which `demo_dataset` then makes."""
        return False

    def training_diagnostics(self) -> Mapping[str, SourceT]:
        """Return further sets that training scores and `eval` does not, such as a sample of the training data."""
        return {}

    def default_steps(self, source: SourceT) -> int | None:
        """Return a length that suits the training data, for a config that sets neither `steps` nor `epochs`."""
        return None

    def check_start(self) -> None:
        """Raise an `InputError` if a new run needs a warm start that the config does not name."""

    def initial_weights(self) -> Weights:
        """Return values from files, such as word vectors, that replace some of `init`'s in a new run."""
        return {}

    @property
    def prefers_small_batches(self) -> bool:
        """Whether a CPU predicts as quickly in small batches as in whole ones, which then need not be compiled."""
        return False

    def prediction_examples(self) -> Iterable[Example]:
        """Return an example of each shape that `predict` may pass to `infer`, if they are known, for `Run.warm_up`."""
        return ()

    def write_results(self, source: SourceT, outputs: Outputs) -> None:
        """Write the files that the config asks `eval` for. Only the first host calls this."""

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        super().__init__(config, assets, inherited)
        self.settings = build_section(self.schema, flatten(config))
        self.settings.check()

    def with_host_keys(self, config: ConfigDict) -> Self:
        """Return a copy for a config that differs only in `host_keys`. It shares all that this one has computed."""
        recipe = copy.copy(self)
        recipe.config = config
        recipe.settings = build_section(self.schema, flatten(config))
        recipe.settings.check()
        return recipe

    @property
    def image_rules(self) -> ImageRules:
        """How this run decodes its images."""
        return ImageRules(self.versions.reading)

    @functools.cached_property
    def splits(self) -> Splits[DatasetT]:
        assert isinstance(self.settings.data, SplitConfig)
        return Splits(self.settings.data, self.read_dataset, self.demo_dataset, self.versions)

    def training_data(self) -> SourceT:
        return self.make_source(self.splits.train)

    def validation_data(self) -> dict[str, SourceT]:
        return {} if self.splits.valid is None else {"valid": self.make_source(self.splits.valid)}

    def test_data(self) -> SourceT:
        """Return the examples of `data.test`, for `jtrain eval --split=test`."""
        return self.make_source(self.splits.usable("test"))
