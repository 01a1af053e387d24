"""`Run`, a trained model, and `load`, which opens one."""

import contextlib
import copy
import itertools
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
from ml_collections import ConfigDict

from jtrain.api import scoring
from jtrain.config.exporting import record_for_export
from jtrain.config.loading import resolve_config, with_rivals_unset
from jtrain.config.resolved import ResolvedConfig
from jtrain.config.trust import trusting
from jtrain.contract import checks, nnx_state
from jtrain.contract.recipe import Assets, Batch, Recipe, Row
from jtrain.data.pipeline.batches import stack
from jtrain.data.source import Example
from jtrain.errors import InputError
from jtrain.evaluation.evaluator import Evaluator, kind_of
from jtrain.evaluation.loading import Choice, TrainedModel, check_changes, devices_for, open_model
from jtrain.evaluation.prediction import SecondLook
from jtrain.evaluation.scored_sets import Scored, ScoredSets
from jtrain.logging_guard import keep_root_logger
from jtrain.runtime import memory
from jtrain.runtime.mesh import build_mesh
from jtrain.schema.core import MODEL_AXIS
from jtrain.schema.keys import Role, flatten, nest
from jtrain.storage import weights
from jtrain.storage.checkpoints import reader as checkpoints
from jtrain.storage.export import write_export
from jtrain.storage.outputs import SparingFolder
from jtrain.storage.run_folder import PathLike, RunFolder
from jtrain.storage.weights import Weights

if TYPE_CHECKING:
    from jtrain.training.job import Job
    from jtrain.training.state import TrainState


class Run:
    """A trained model with its config and assets. `jtrain.train` and `jtrain.load` return one.

    Attributes:
        config: The run's config, with any overrides. What is assigned to it takes effect at the next call.
        step: The checkpoint's step, or None for averaged, exported or imported weights.

    Example:
        >>> run = jtrain.load("runs/xor")
        >>> run.predict("0,1")[0]["class"], run.evaluate()["accuracy"]
        ('different', 1.0)
    """

    def __init__(self, model: TrainedModel, validation: Scored | None = None) -> None:
        """`train` passes the `validation` sets that it has already read. Without them, `evaluate` reads them."""
        self._config = model.config
        self._record = model.record
        self._evaluator = model.evaluator
        self._recipe = model.evaluator.recipe
        self._variables = model.variables
        self._validation = validation
        self._state: TrainState | None = None
        self.config: ConfigDict = model.config.to_config_dict()
        self.step = model.step
        self._followed = copy.deepcopy(flatten(self.config))
        self._config_lock = threading.Lock()

    @property
    def recipe(self) -> Recipe:
        """The run's recipe. Its `infer` and `loss` are pure functions of `variables` and a batch."""
        self._follow_config()
        return self._recipe

    @property
    def model(self) -> Any:
        """The Flax module. A linen one takes `variables` in its `apply`. An NNX one holds them."""
        return nnx_state.model_with(self.recipe, self._variables)

    @property
    def variables(self) -> Any:
        """The trained variables, on the devices, in the form that the recipe's `init` gives.

        Example:
            >>> run = jtrain.load("runs/xor")
            >>> jax.grad(lambda x: run.model.apply(run.variables, x)[0, 0])(np.float32([[0, 1]])).shape
            (1, 2)
        """
        return jax.tree.map(lambda x: x, nnx_state.for_recipe(self.recipe, self._variables))

    @property
    def mesh(self) -> jax.sharding.Mesh:
        """The devices that `variables` are on. A model with sharding constraints runs under `jax.set_mesh` of it."""
        self._follow_config()
        return self._evaluator.devices.mesh

    @property
    def assets(self) -> Assets:
        """What the recipe fitted to its data, such as a vocabulary, by name."""
        return copy.deepcopy(self._record.assets)

    @property
    def state(self) -> "TrainState | None":
        """The checkpoint's whole `TrainState`, to train on from. It is None where `step` is.

        It has the config of training, but for those overrides that may change on resume, such as the data's paths.

        Example:
            >>> state = jtrain.load("runs/xor").state
            >>> state, report = jax.jit(jtrain.train_step)(state, next(jtrain.batches(state)))
        """
        if self.step is None:
            return None
        # A step that was given the last one as a donation has deleted its arrays.
        if self._state is None or any(x.is_deleted() for x in jax.tree.leaves(self._state)):
            folder = self.recipe.folder
            assert folder is not None
            with keep_root_logger(), checks.reporting_user_errors(type(self._recipe)):
                job = self._training_job() if self._state is None else self._state.job
                checkpoint = checkpoints.read_checkpoint(folder, self.step, job.templates.as_checkpoint())
                self._state = job.restored_state(checkpoint)
        return self._state

    @property
    def history(self) -> list[Row]:
        """The rows of the run's metrics.jsonl. An export has none."""
        from jtrain.reporting.logs import read_rows  # Predicting need not import TensorBoard.

        return read_rows(self._recipe.folder) if self._recipe.folder else []

    def _repr_html_(self) -> str:
        """Show the scores and the curves in a notebook."""
        from jtrain.reporting.report import render_cell

        return render_cell(str(self._recipe.folder), self.history, self.step)

    def predict(self, inputs: Any) -> list[Row]:
        """Return the rows that `jtrain predict` prints, for one input or an iterable of them.

        The recipe's page says what an input may be. One that cannot be read gets a row with `error`. Several
        threads may call this at once.

        Example:
            >>> [row["class"] for row in jtrain.load("runs/xor").predict(["0,1", [1, 1]])]
            ['different', 'equal']
        """
        return list(self.stream(scoring.as_many(inputs)))

    def stream(self, inputs: Iterable[Any]) -> Iterator[Row]:
        """Yield the rows of `predict` as they are ready, without holding all inputs in memory."""
        self._follow_config()
        with self._config_lock:  # Another thread may be halfway through a change.
            recipe, evaluator, variables = self._recipe, self._evaluator, self._variables
        yield from scoring.stream_rows(recipe, evaluator, variables, inputs)

    def warm_up(self, samples: Any = ()) -> None:
        """Compile now, so that `predict` need not, however many inputs it is given.

        Args:
            samples: Inputs to predict, one of each shape that is to come. Only a recipe whose inputs may have any
                shape needs them: see docs/serving.md.
        """
        examples = [*self.recipe.prediction_examples(), *self._prepared(samples)]
        if not examples:
            raise InputError("This model's inputs have no fixed shapes. Pass samples of them to warm_up.")
        with checks.reporting_user_errors(type(self._recipe)), memory.explaining("predicting"):
            self._evaluator.warm_up(self._variables, examples)

    def examples(self, inputs: Any) -> list[Batch]:
        """Return inputs as the model sees them: read, preprocessed and stacked into batches, in their order.

        It takes what `predict` takes, and runs the model too. A batch has neighbours of one shape, up to `batch_size`.

        Example:
            >>> run = jtrain.load("runs/xor")
            >>> (batch,) = run.examples(["0,1", "1,1"])
            >>> run.recipe.infer(run.variables, batch)["y"].shape
            (2, 2)
        """
        batches = []
        size = self._evaluator.batch_size
        for _, group in itertools.groupby(self._prepared(inputs), kind_of):
            alike = list(group)
            for start in range(0, len(alike), size):
                part = alike[start : start + size]
                batches.append(stack(part, len(part), real=len(part)))
        return jax.device_put(batches)

    def evaluate(
        self, predictions: PathLike | None = None, *, split: Literal["valid", "test"] = "valid"
    ) -> dict[str, float]:
        """Score every example of a split, and return the metrics.

        Args:
            predictions: A file to write each example's result to, as JSON Lines.
            split: "valid" for the validation data, or "test" for `data.test`.
        """
        scoring.check_split(split)
        self._follow_config()
        with keep_root_logger(), checks.reporting_user_errors(type(self._recipe)):
            scored = self._sets_to_score(split)
            evaluator = self._evaluator if scored.recipe is self._recipe else self._evaluator.for_recipe(scored.recipe)
            return scoring.score_sets(scored, evaluator, self._variables, predictions)

    def weights(self) -> Weights:
        """Return the variables as NumPy arrays, under the paths that an export uses, such as `params/output/kernel`."""
        return weights.by_path(self._evaluator.devices.fetch_weights(self._variables))

    def export(self, folder: PathLike) -> None:
        """Write a folder with all that `jtrain.load` needs, and any programs that run the model without jtrain.

        Its config has none of this machine's paths, so evaluating it needs `data.valid` or `data.test`.

        Example:
            >>> jtrain.load("runs/xor", average=2).export("exported")
        """
        self._follow_config()
        tensors = self.weights()
        write_export(RunFolder(folder), record_for_export(self._config, self._record), tensors, self._programs(tensors))

    def _trained_model(self) -> TrainedModel:
        """Return what `config` now describes."""
        self._follow_config()
        with self._config_lock:
            return TrainedModel(self._config, self._record, self._evaluator, self._variables, self.step)

    def _programs(self, tensors: Weights) -> Iterator[tuple[str, bytes]]:
        """An exported program is for one device, on which the model's sharding constraints do nothing."""
        one_device = build_mesh(jax.local_devices()[:1])
        with contextlib.nullcontext() if self._recipe.per_device else jax.set_mesh(one_device):
            programs = list(self._recipe.programs(tensors))
        yield from programs

    def _training_job(self) -> "Job":
        """Return the run's job, with the overrides that only suit scoring and predicting undone."""
        from jtrain.training.job import Job  # Predicting need not import Optax.

        as_trained = flatten(self._record.config)
        values = {**self._config.values, "mesh.model": self.mesh.shape[MODEL_AXIS]}
        for name, key in self._config.keys.items():
            # Code that the stored config names may not have been trusted.
            if name in as_trained and key.in_eval and not key.on_resume and Role.IMPORTED not in key.role:
                values[name] = as_trained[name]
        return Job(resolve_config(nest(values)), self._record)

    def _prepared(self, inputs: Any) -> list[Example]:
        """Return the examples that `predict` makes of some inputs. Only the recipe knows how, so it must predict."""
        inputs = list(scoring.as_many(inputs))
        if not inputs:
            return []
        recipe = copy.copy(self.recipe)
        examples: list[Example] = []

        def infer(given: Sequence[Example], lengths: Sequence[int] = ()) -> list[Example]:
            examples.extend(example for example in given if not isinstance(example, SecondLook))
            return self._evaluator.infer(self._variables, given, lengths)

        with (
            tempfile.TemporaryDirectory() as scratch,
            checks.reporting_user_errors(type(recipe)),
            memory.explaining("predicting"),
        ):
            recipe.folder = SparingFolder(scratch)  # Nobody has asked for the pictures that it may draw.
            for row in recipe.predict(inputs, infer):
                if "error" in row:
                    raise InputError(f"The input {row.get('input', '')} {row['error']}")
        return examples

    def _follow_config(self) -> None:
        """Take up what the user has assigned to `config`, as `load` takes its overrides."""
        with self._config_lock, checks.reporting_user_errors(type(self._recipe)):
            assigned = flatten(self.config)
            changes = {name: value for name, value in assigned.items() if value != self._followed.get(name)}
            if not changes:
                return
            config = resolve_config(nest({**self._config.values, **with_rivals_unset(changes)}))
            check_changes(self._config, config, self._record)
            if all(name.startswith(self._recipe.host_keys) for name in changes):
                recipe = copy.copy(self._recipe)  # It shares all that has been computed, and other threads keep theirs.
                recipe.config = config.to_config_dict()
                recipe.settings = config.settings
                self._recipe = recipe
            else:
                self._rebuild(config)
            self._config = config
            self._followed = copy.deepcopy(assigned)

    def _rebuild(self, config: ResolvedConfig) -> None:
        """Start afresh, since any key may have gone into the model, a compiled program or the data that was read."""
        recipe = config.create_recipe(self._recipe.assets, rules=self._record.rules)
        recipe.folder = self._recipe.folder
        model = checks.abstract_model(recipe)
        expected = weights.by_path(model.shapes)
        weights.check_fit(weights.by_path(self._variables), expected, "What was trained", "Change the config back.")
        devices = devices_for(recipe, model, self._record)
        self._variables = devices.place(self._evaluator.devices.fetch_weights(self._variables))
        self._evaluator = Evaluator(recipe, devices, config.settings.batch_size_on(devices.batch_shards))
        self._recipe = recipe
        self._validation = None

    def _sets_to_score(self, split: str) -> Scored:
        sets = ScoredSets(self._config, self._record, self._recipe)
        if split == "test":
            return sets.test()
        return self._validation or sets.validation()


@keep_root_logger()
@memory.explaining("making the model")
def load(
    folder: PathLike,
    *,
    checkpoint: Choice = "best",
    average: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Run:
    """Open a trained model. Neither this nor predicting changes any process-wide setting.

    Args:
        folder: A run folder, `RUN@STEP`, an export, what `jtrain import` wrote, or a pretrained model: "latin_print".
        checkpoint: Which of a run's checkpoints to use: "best", "latest", or the step of any that it has kept.
        average: Use the mean of this many of the best checkpoints.
        overrides: Changes to the config, by dotted key. The tables in docs/keys/ say which keys may change.
        trust_code: Let the stored config import any code, even what came with the folder.

    Example:
        >>> jtrain.load("runs/xor", checkpoint=100, overrides={"batch_size": 2}).step
        100
    """
    with trusting(trust_code):
        return Run(open_model(RunFolder.for_reading(folder), overrides, checkpoint, average))
