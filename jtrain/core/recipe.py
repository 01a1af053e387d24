"""The contract between the core and a model family."""

import abc
import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.terms import Terms
from jtrain.data.records import Record
from jtrain.data.source import Example, Source
from jtrain.errors import InputError, import_named, nearest
from jtrain.runs.folder import RunFolder
from jtrain.runs.pictures import Gallery, Picture

Variables = dict[str, Any]
"""Flax collections: `params`, and whatever else training changes, such as `batch_stats` or a reward baseline."""

Batch = dict[str, Array]
"""Stacked examples. The core adds `mask`, false on padded rows, and, for rows from a source, `index`."""

Weights = dict[str, np.ndarray]
"""Variables by their paths, such as `params/output/kernel`."""

Assets = dict[str, Any]
"""What prediction needs besides weights, such as a vocabulary: JSON values by name."""

Infer = Callable[[Sequence[Example]], list[Example]]
"""Runs `Recipe.infer` on examples of any shapes, and returns each one's outputs, in order."""

TUNED = "tuned"
"""The collection that holds the results of `Recipe.tune`."""

_BUILT_IN = "jtrain.recipes"


@dataclasses.dataclass(frozen=True)
class Step:
    """Where a loss is being computed."""

    training: bool
    key: PRNGKeyArray
    number: Int[Array, ""] | int = 0
    """How many steps came before this one; 0 in evaluation."""
    progress: Float[Array, ""] | float = 1.0
    """The share of the optimiser's schedule that is done once this update is."""


class Rounds(NamedTuple):
    """Training in rounds of `steps` updates, with a pass of `Recipe.refresh` over the training data before each."""

    steps: int
    reset_optimizer: bool = False


class Part(NamedTuple):
    """A top-level module that may start from a run of its own, and the assets that go with its weights."""

    module: str
    assets: Sequence[str]


class Recipe(abc.ABC):
    """Data, a model, a loss, scores and a predictor. The loop, optimiser, checkpoints and logs are the core's.

    `init`, `loss`, `infer` and `refresh` are compiled, so they must be pure. The other methods run on the host.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The recipe's own config keys, nested, and its defaults for the core's. A type stands for an optional value."""

    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {}
    """The validation metrics besides `loss` that may rank checkpoints, and which way is better."""

    fixed_keys: ClassVar[Sequence[str]] = ()
    """Data and decoding keys that the weights depend on, which `eval` and `predict` therefore refuse to change."""

    path_keys: ClassVar[Sequence[str]] = ()
    """Keys besides `data.train` that name what to train on, as a path or a list of them. They may move, as it may."""

    validation_path_keys: ClassVar[Sequence[str]] = ()
    """The same, for further validation sets."""

    starts_from_backbones: ClassVar[bool] = False
    """Whether `init_from` may be a Hugging Face name, or a weight file that fills only part of the model."""

    start_keys: ClassVar[Mapping[str, Part]] = {}
    """Keys that name a run for one part to start from. They win over `init_from`, and later ones over earlier."""

    folder: RunFolder | None = None
    """The run or export that a trained model came from, for `predict` to write its files into."""

    @classmethod
    def translate_checkpoints(cls, notes: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], Assets]:
        """Return the config keys and assets that the original's files state, given what each holds besides weights."""
        return {}, {}

    @classmethod
    def translate_config(cls, file: str, content: Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict | None:
        """Return the config that a YAML file of the original's amounts to, or None if it is not one of those.

        `overrides` are what the user sets on top of it, which the core applies afterwards.
        """
        return None

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        """`assets` are a saved run's. Without them they are fitted, starting from those `inherited` by `init_from`."""
        self.config = config
        self.dtype = jnp.dtype(config.precision)
        self._assets = assets
        self._inherited = inherited or {}

    @functools.cached_property
    def assets(self) -> Assets:
        return self.fit_assets(self._inherited) if self._assets is None else self._assets

    def fit_assets(self, inherited: Assets) -> Assets:
        return {}

    @abc.abstractmethod
    def training_data(self) -> Source: ...

    @abc.abstractmethod
    def validation_data(self) -> dict[str, Source]:
        """Return the validation sets by name. A metric that an earlier set has too becomes `NAME/metric`."""

    @functools.cached_property
    def model(self) -> nn.Module:
        return self.build_model()

    @abc.abstractmethod
    def build_model(self) -> nn.Module: ...

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> Variables:
        """Return fresh variables, from the config and the assets alone."""

    def pretrained(self) -> str | None:
        """Name the weights to start from where `init_from` does not."""
        return None

    def frozen(self, paths: Collection[str]) -> Collection[str]:
        """Return those of the weights' paths, below `params/`, that the recipe's own keys keep from training."""
        return ()

    @abc.abstractmethod
    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        """Return the terms, with padded rows left out, and the collections other than `params` that have changed."""

    @abc.abstractmethod
    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        """Return the model's answers, one row for each example, without reading its labels."""

    def tune(self, source: Source, outputs: Mapping[int, Example]) -> Example:
        """Fit values such as thresholds to the first validation set. Only training calls this, at each evaluation.

        They are saved with the weights in the collection `tuned`, which `init` must have, and from then on are
        added to each example's outputs. They must not affect the loss.
        """
        return {}

    def score(self, source: Source, outputs: Mapping[int, Example]) -> dict[str, float]:
        """Compute the metrics that are not sums, from `infer`'s outputs by example index.

        One named `metric:PART` is a detail: it is recorded, and left out of the console and the report's curves.
        """
        return {}

    @abc.abstractmethod
    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        """Yield a JSON row for each input, in order. One that cannot be read gets a row with `error`."""

    def results(self, source: Source, outputs: Mapping[int, Example]) -> Iterable[dict[str, Any]]:
        """Yield a JSON row for each validation example, which `jtrain eval` writes."""
        return ()

    def figures(self, source: Source, outputs: Mapping[int, Example]) -> list[Gallery]:
        """Draw validation results for the report."""
        return []

    def picture(self, example: Example) -> Picture:
        """Draw a training example as the model sees it."""
        raise InputError(f"The recipe {self.config.recipe} has no preview.")

    def sample_input(self, folder: RunFolder) -> str | list[str]:
        """Name an input to try `predict` on, with any flags, writing one into the run's folder if need be."""
        return "INPUT"

    def rounds(self) -> Rounds | None:
        return None

    def refresh(self, variables: Variables, batch: Batch) -> Variables:
        """Return the collections that one batch changes before a round, such as a table of pseudo-labels."""
        return {}

    def records(self) -> dict[str, Iterable[Record]]:
        """Return the data as `jtrain pack` writes it: records for `train` and, if it is a set of its own, `valid`."""
        raise InputError(f"The recipe {self.config.recipe} cannot pack its data.")

    def programs(self, weights: Weights) -> Iterable[tuple[str, bytes]]:
        """Yield the names and contents of files for `jtrain export` that run the model without jtrain."""
        return ()

    def import_weights(self, tensors: Weights) -> Weights:
        """Rename and reshape tensors from the PyTorch original."""
        raise InputError(f"The recipe {self.config.recipe} has no PyTorch original to import from.")

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        """Fit weights that were trained under other `assets` to this run's, filling any gaps from `fresh`."""
        return weights


def built_in_recipes() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__)]


def find_recipe(name: str) -> type[Recipe]:
    """Return a built-in recipe by its name, or a user's own by `package.module:Class`."""
    built_in = built_in_recipes()
    if name in built_in:
        return importlib.import_module(f"{_BUILT_IN}.{name}.recipe").RECIPE
    if "." not in name and ":" not in name:
        raise InputError(f"There is no recipe {name!r}. The nearest is {nearest(name, built_in)!r}.")
    found = import_named("recipe", name)
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise InputError(f"{name} is not a subclass of jtrain.Recipe.")
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"{name} lacks {', '.join(missing)}, which every recipe must define.")
    return found
