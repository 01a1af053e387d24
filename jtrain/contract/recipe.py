"""The contract between the core and a model family."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.contract import annotations
from jtrain.contract.terms import Terms
from jtrain.data.formats.records import Record
from jtrain.data.rules import Rules
from jtrain.data.source import Example, Source
from jtrain.data.splits import Split
from jtrain.errors import InputError
from jtrain.reporting.pictures import Gallery, Picture
from jtrain.schema.core import Config
from jtrain.schema.keys import build_section, flatten
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.weights import Variables, Weights

if TYPE_CHECKING:
    import optax

Batch = dict[str, Array]
"""Stacked examples. The core adds `mask`, which is false on padded rows.

In training and evaluation it also adds `index`, which is each example's position in its `Source`.
"""

Assets = dict[str, Any]
"""What prediction needs besides weights, such as a vocabulary: JSON values by name."""

Outputs = Mapping[int, Example]
"""What `Recipe.infer` returned for each example of a source, by the example's index."""

Row = dict[str, Any]
"""One line of JSON output."""

Directions = Mapping[str, Literal["min", "max"]]
"""Whether lower or higher is better, for each metric."""

TUNED = "tuned"
"""The collection that holds the results of `Recipe.tune`."""

SourceT = TypeVar("SourceT", bound=Source)
RecipeT = TypeVar("RecipeT", bound="Recipe")


class Infer(Protocol):
    """Runs `Recipe.infer` on examples of any shapes, and returns the outputs of each, in order.

    Examples of like `lengths` are batched together, since a search goes on until its longest has finished.

    Example:
        >>> def predict(self, inputs, infer: jtrain.Infer):
        ...     return ({"y": float(output["y"])} for output in infer([{"x": np.float32(x)} for x in inputs]))
        >>> list(predict(None, ["2"], lambda examples: [{"y": example["x"] + 1} for example in examples]))
        [{'y': 3.0}]
    """

    def __call__(self, examples: Sequence[Example], lengths: Sequence[int] = (), /) -> list[Example]: ...


@dataclasses.dataclass(frozen=True)
class Step:
    """What `Recipe.loss` is told about the step that calls it.

    Example:
        >>> run = jtrain.load("runs/xor")
        >>> step = jtrain.Step(training=False, key=jax.random.key(0))
        >>> terms, changed = run.recipe.loss(run.variables, next(jtrain.batches(run.state, "valid")), step)
    """

    training: bool
    """False in evaluation, where dropout and the updates of BatchNorm should be off."""
    key: PRNGKeyArray
    """The random key. It depends on the seed and the step alone or, in evaluation, on which batch this is."""
    number: Int[Array, ""] | int = 0
    """How many steps came before this one. It is 0 in evaluation."""
    progress: Float[Array, ""] | float = 1.0
    """The share of the learning-rate schedule that is done after this update."""


class Rounds(NamedTuple):
    """Training in rounds of `steps` updates, or of a duration such as "2 epochs", as self-training needs.

    Before each round, the core runs `Recipe.refresh` over the training data. With `reset_optimizer`, each round also
    starts with a fresh optimiser state and schedule. With `stop_early`, early stopping ends the round and not the run,
    and the next round takes the rest of its steps.

    Example:
        >>> jtrain.Rounds("2 epochs").reset_optimizer
        False
    """

    steps: int | str
    reset_optimizer: bool = False
    stop_early: bool = False


class Part(NamedTuple):
    """A top-level module of the model that can be warm-started from a run of its own, and the assets that it needs.

    Example:
        >>> start_keys = {"start.decoder": jtrain.Part("decoder", ["vocabulary"])}
    """

    module: str
    assets: Sequence[str]
    companions: Sequence[str] = ()
    """Further top-level modules that are trained as one with it, and so come from the same run."""
    convert: "Callable[[Any, Weights], Weights] | None" = None
    """Lets the key name a PyTorch file too. Given the recipe and the file's tensors, it returns the part's weights."""


class Member(NamedTuple, Generic[RecipeT]):
    """One model of an ensemble.

    Example:
        >>> run = jtrain.load("runs/xor")
        >>> members = [jtrain.Member(run.recipe, run.variables)] * 2
        >>> run.recipe.infer_ensemble(members, {"x": np.float32([[0, 1]])})["y"].shape
        (1, 2)
    """

    recipe: RecipeT
    variables: Variables


class Recipe(abc.ABC, Generic[SourceT]):
    """A model family: its data, model, loss and predictor. The core has the loop, optimiser, checkpoints and logs.

    A subclass defines the seven abstract methods, which come first. All other hooks are optional, and the built-in
    recipes have no others. docs/own-recipe.md has a whole example.

    `init`, `loss`, `infer` and `refresh` are compiled, so they must be pure. The other methods run on the host. The
    core may call hooks in any order, and may leave any out: `predict` reads no data, and `eval` needs no training data.

    Attributes:
        config: The whole config, as an `ml_collections.ConfigDict`. It must not be changed.
        settings: The keys that `schema` declares, as an instance of it.
        dtype: The dtype that `config.precision` names, to pass to the layers.
        assets: What `fit_assets` returned when the run began.
        saved_assets: Those of the saved run that the recipe was made for, or None in a new run.
        inherited_assets: Those of the run that a new one starts from.
        model: What `build_model` returned.
        folder: The run or export that a trained model came from. `predict` may write files there.

    Example:
        >>> class Line(jtrain.Recipe):
        ...     def training_data(self):
        ...         return jtrain.Source.of([{"x": np.float32([x]), "y": np.float32([2 * x])} for x in range(4)])
        ...     def validation_data(self):
        ...         return {}
        ...     def build_model(self):
        ...         return flax.linen.Dense(1)
        ...     def init(self, key):
        ...         return self.model.init(key, jnp.zeros((1, 1)))
        ...     def infer(self, variables, batch):
        ...         return {"y": self.model.apply(variables, batch["x"])}
        ...     def loss(self, variables, batch, step):
        ...         errors = (self.infer(variables, batch)["y"] - batch["y"])[:, 0]
        ...         return {"loss": jtrain.Term.of(errors**2, batch["mask"])}, {}
        ...     def predict(self, inputs, infer):
        ...         return ({"y": output["y"].item()} for output in infer([{"x": np.float32([x])} for x in inputs]))
        >>> config = {"recipe": Line, "steps": 200, "optimizer": {"learning_rate": 0.1}}
        >>> round(jtrain.train(config, "runs/line").predict([5])[0]["y"])
        10
    """

    # Required.

    @abc.abstractmethod
    def training_data(self) -> SourceT:
        """Return the examples to train on."""

    @abc.abstractmethod
    def validation_data(self) -> Mapping[str, SourceT]:
        """Return the validation sets by name. A metric that an earlier set has too is logged as `NAME/metric`."""

    @abc.abstractmethod
    def build_model(self) -> Any:
        """Return the Flax model, linen or NNX. Other methods use it as `self.model`."""

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray) -> Variables:
        """Return the model's initial variables, from the config and the assets alone.

        If they are an `nnx.State`, the other methods get one too, and may return one as the changed collections.
        Partitioning annotations say how the core splits them: see docs/large-models.md.
        """

    @abc.abstractmethod
    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        """Return named `Term`s that ignore padded rows, and the changed collections, such as `batch_stats`."""

    @abc.abstractmethod
    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        """Return the model's outputs by name, with one row for each example. It must not read the labels.

        A model that samples may add a parameter named `keys`, and is then given a random key for each row.
        """

    @abc.abstractmethod
    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        """Yield a JSON row for each of a user's inputs, in order. One that cannot be read gets a row with `error`."""

    # Optional: config keys and assets.

    schema: ClassVar[type[Config]] = Config
    """The config's keys, each with its type, range and meaning. The next four attributes add to them more briefly."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The recipe's own keys, nested, and its defaults for the core's. A type, such as `int`, marks an optional key."""

    fixed_keys: ClassVar[Sequence[str]] = ()
    """Data and decoding keys that the parameters depend on. `eval` and `predict` refuse to change them."""

    path_keys: ClassVar[Sequence[str]] = ()
    """Further keys that name training data, as a path or a list. Like `data.train`, they may change on resume."""

    validation_path_keys: ClassVar[Sequence[str]] = ()
    """Further keys that name validation data. Like `data.valid`, they may change on resume."""

    host_keys: ClassVar[tuple[str, ...]] = ()
    """Prefixes of keys that only `predict` reads, anew at each call. Changing one in `Run.config` compiles nothing."""

    def fit_assets(self, inherited: Assets) -> Assets:
        """Compute a vocabulary or statistics for a new run. `inherited` has those of the run that it starts from."""
        return {}

    # Optional: data and length.

    has_demo_data: ClassVar[bool] = False
    """Whether demo data stands in when `data.train` is not set. A model that saw other data is not scored on it."""

    @property
    def has_demo_test(self) -> bool:
        """Whether the demo data has a test set, for `test_data` to return."""
        return False

    @property
    def generates_data(self) -> bool:
        """Whether the config asks for generated data, such as rendered text, in place of `data.train`."""
        return False

    def test_data(self) -> SourceT | None:
        """Return the examples of `data.test`. With None, `validation_data` is given that path as `data.valid`."""
        return None

    def training_split(self) -> Split | None:
        """Return the rows of `training_data`, if they can be had without making it. `eval` counts overlap with them."""
        return None

    def training_diagnostics(self) -> Mapping[str, SourceT]:
        """Return further sets that training scores and `eval` does not, such as a sample of the training data."""
        return {}

    def default_steps(self, source: SourceT) -> int | None:
        """Return a length that suits the training data, for a config that sets neither `steps` nor `epochs`."""
        return None

    # Optional: devices and prediction.

    per_device: bool = False
    """Whether the compiled methods see one device's rows, and not the whole batch. That spares devices most exchanges.

    All that spans rows must then go through `jtrain.nn`'s collectives, as its BatchNorm and dropout do.
    The methods see whole weights, so a model that is to run split over the mesh leaves this off.
    """

    @classmethod
    def is_per_device(cls, settings: Any) -> bool:
        """Return `per_device` for a run with these settings, where it depends on them."""
        return cls.per_device

    @property
    def cpu_prediction_batch_size(self) -> int | None:
        """The most rows that a CPU gains from in `predict`. Larger batches then need not be compiled."""
        return None

    def prediction_examples(self) -> Iterable[Example]:
        """Return an example of each shape that `predict` may pass to `infer`, if they are known, for `Run.warm_up`."""
        return ()

    # Optional: evaluation.

    metrics: ClassVar[Directions] = {}
    """The validation metrics besides `loss` that may rank checkpoints, each with "min" or "max"."""

    def score(self, source: SourceT, outputs: Outputs) -> dict[str, float]:
        """Compute the metrics that are not plain sums, such as an error rate over the whole set.

        A metric named `metric:PART` is recorded, but left out of the console and the report's curves.
        """
        return {}

    def results(self, source: SourceT, outputs: Outputs) -> Iterable[Row]:
        """Yield a JSON row for each scored example, for `jtrain eval` to write."""
        return ()

    def write_results(self, source: SourceT, outputs: Outputs) -> None:
        """Write the files that the config asks `eval` for. Only the first host calls this."""

    def tune(self, source: SourceT, outputs: Outputs) -> Example:
        """Fit values such as thresholds to the first validation set. Training calls this at each evaluation.

        They are saved with the weights in the collection `tuned`, which `init` must have, and from then on are
        added to each example's outputs. They must not affect the loss.
        """
        return {}

    # Optional: pictures and hints.

    def figures(self, source: SourceT, outputs: Outputs) -> list[Gallery]:
        """Draw validation results for the report."""
        return []

    def picture(self, example: Example) -> Picture:
        """Draw a training example as the model sees it, for `jtrain preview`."""
        raise InputError(f"The recipe {self.config.recipe} has no preview.")

    def sample_input(self, folder: RunFolder) -> str | list[str]:
        """Return arguments for the `jtrain predict` command that a finished run suggests, or [] for none.

        It may write to `folder`.
        """
        return "INPUT"

    # Optional: warm starts and freezing.

    starts_from_backbones: ClassVar[bool] = False
    """Whether `init_from` may be a Hugging Face name, or a weight file that fills only part of the model."""

    start_keys: ClassVar[Mapping[str, Part]] = {}
    """Keys that name a run for one part to start from. They override `init_from`, and later ones override earlier."""

    new_modules: ClassVar[Sequence[str]] = ()
    """Modules that a warm start need not fit, by their paths below `params/`, such as "head". All others must."""

    def check_start(self) -> None:
        """Raise an `InputError` if a new run needs a warm start that the config does not name."""

    def initial_weights(self) -> Weights:
        """Return values from files, such as word vectors, that replace some of `init`'s in a new run."""
        return {}

    @property
    def starts_trained(self) -> bool:
        """Whether `initial_weights` gives a whole trained model, which is then ranked with the later checkpoints."""
        return False

    def pretrained(self) -> str | None:
        """Return a weight file or a Hugging Face name to start from, when the config names no warm start."""
        return None

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        """Convert weights that were trained with other `assets`, as by moving each token's row to its new id.

        `fresh` has this run's initial weights, to fill any gaps.
        """
        return weights

    def frozen(self, paths: Collection[str]) -> Collection[str]:
        """Return those of the parameters' paths, below `params/`, that must not be trained."""
        return ()

    # Optional: ensembles.

    ensemble_keys: ClassVar[Sequence[str]] = ()
    """Prefixes of the keys that decide what the examples and the outputs are, and so must agree among the members."""

    ensemble_assets: ClassVar[Sequence[str]] = ("",)
    """Prefixes of the names of such assets. By default, all must agree."""

    def infer_ensemble(self, members: "Sequence[Member]", batch: Batch) -> dict[str, Array]:
        """Return what `infer` does, from the members' mean probabilities. This recipe is the first member's."""
        raise NotImplementedError

    def tune_ensemble(self, tuned: Sequence[Example]) -> Example:
        """Return an ensemble's values of the collection `tuned`, given each member's."""
        return tuned[0]

    # Optional: the update rule.

    def layer_depths(self, paths: Collection[str]) -> Mapping[str, int]:
        """Number the layer of each of the parameters' paths, from the input on, for `optimizer.layer_decay`."""
        return {}

    def build_optimizer(self, schedule: "optax.Schedule") -> "optax.GradientTransformation | None":
        """Return a whole Optax transformation to use instead of `optimizer.name`, with its own rate and weight decay.

        `schedule` is the config's learning rate. The core still freezes, clips, accumulates and saves. This is called
        once for each parameter group, and while the step is traced, so it must be pure.
        """
        return None

    # Optional: training in rounds.

    def rounds(self) -> Rounds | None:
        """Return `Rounds` to train in rounds, or None to train as usual."""
        return None

    def refresh(self, variables: Variables, batch: Batch) -> Variables:
        """Return the collections that one batch changes before a round, such as a table of pseudo-labels."""
        return {}

    # Optional: other programs' files.

    @classmethod
    def translate_config(cls, file: str, content: Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict | None:
        """Turn a YAML config of the original program into ours, or return None if the file is not one.

        `overrides` are the user's changes on top of it, which the core applies afterwards.
        """
        return None

    @classmethod
    def read_original(cls, source: str) -> tuple[Weights, Mapping[str, Any]] | None:
        """Return the tensors and the notes of what `jtrain import` is given, or None to have it read as PyTorch's."""
        return None

    @classmethod
    def translate_checkpoints(cls, notes: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], Assets]:
        """Return the config keys and assets for `jtrain import`, given what each file holds besides its tensors."""
        return {}, {}

    def import_weights(self, tensors: Weights) -> Weights:
        """Rename and reshape the tensors of a PyTorch state dict to this model's."""
        raise InputError(f"The recipe {self.config.recipe} has no PyTorch original to import from.")

    def programs(self, weights: Weights) -> Iterable[tuple[str, bytes]]:
        """Yield the names and contents of files that run the model without jtrain, for `jtrain export`."""
        return ()

    def records(self) -> dict[str, Iterable[Record]]:
        """Return the records of each split, by its name, for `jtrain pack`."""
        raise InputError(f"The recipe {self.config.recipe} cannot pack its data.")

    # Supplied by the core.

    folder: RunFolder | None = None

    run_rules = Rules()

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        """Create the recipe for a config.

        `assets` are those of a saved run. Without them, `fit_assets` makes new ones when they are first needed, and is
        given `inherited`, the assets of a warm start.
        """
        self.config = config
        self.dtype = jnp.dtype(config.precision)
        self.saved_assets = assets
        self.inherited_assets = inherited or {}

    @functools.cached_property
    def settings(self) -> Any:
        """The core supplies the ones that it has checked. This is for a recipe that is made by hand."""
        settings = build_section(self.schema, flatten(self.config))
        settings.check()
        return settings

    @functools.cached_property
    def assets(self) -> Assets:
        return self.fit_assets(self.inherited_assets) if self.saved_assets is None else self.saved_assets

    @functools.cached_property
    def model(self) -> Any:
        with annotations.only_recorded():
            return self.build_model()
