"""A config turned into the things that training needs, and the state that it starts from."""

import functools
import logging

import jax
import numpy as np
from ml_collections import ConfigDict

from jtrain.core import contract, starts, weights
from jtrain.core.config import training_paths
from jtrain.core.devices import Devices
from jtrain.core.evaluation import Evaluator
from jtrain.core.optimizers import build_optimizer
from jtrain.core.ranking import Criterion
from jtrain.core.recipe import Assets, find_recipe
from jtrain.core.state import TrainState, create_state
from jtrain.data.batches import BatchReader
from jtrain.data.plan import TrainingPlan
from jtrain.errors import InputError

logger = logging.getLogger(__name__)


class Job:
    """Reads and checks the data, and writes nothing. `assets` are those of the run being resumed."""

    def __init__(self, config: ConfigDict, assets: Assets | None = None) -> None:
        self.config = config
        self.devices = Devices(config)
        inherited = starts.inherited_assets(config) if assets is None else None
        self.recipe = find_recipe(config.recipe)(config, assets, inherited)
        self.criteria = {
            section: Criterion.named_by(self.recipe, section)
            for section in ("checkpoint", "plateau", "early_stopping")
            if config[section].metric is not None
        }
        self.training = self.recipe.training_data()
        self.validation = self.recipe.validation_data()
        self._check_data()
        self.plan = TrainingPlan(self.training.buckets(), config.batch_size * config.optimizer.accumulate, config.seed)
        self.steps = self.length_of(config)
        self.rounds = self.recipe.rounds()
        self._shapes = weights.variable_shapes(self.recipe)
        schedule_steps = self.rounds.steps if self.rounds and self.rounds.reset_optimizer else self.steps
        held = self.recipe.frozen(weights.by_path(self._shapes["params"]))
        self.optimizer = build_optimizer(config.optimizer, self._shapes["params"], schedule_steps, held)
        self.evaluator = Evaluator(self.recipe, self.devices)
        self._create_state = functools.partial(create_state, recipe=self.recipe, optimizer=self.optimizer)
        self.templates: TrainState = self.devices.templates(
            jax.eval_shape(self._create_state, self._shapes, np.uint32(0))
        )

    def length_of(self, config: ConfigDict) -> int:
        """Return the number of steps: by `steps` or `epochs`, or the shorter if both are set."""
        lengths = [config.steps, None if config.epochs is None else config.epochs * self.plan.steps_per_epoch]
        if lengths == [None, None]:
            raise InputError("The config sets no length. Give --config.steps or --config.epochs.")
        return min(length for length in lengths if length is not None)

    def reader(self) -> BatchReader:
        share = self.devices.share(self.config.batch_size, self.config.optimizer.accumulate)
        return BatchReader(self.training, self.plan, share, self.config.seed)

    def fingerprints(self) -> dict[str, str]:
        return {name: source.fingerprint() for name, source in ({"train": self.training} | self.validation).items()}

    def facts(self) -> dict[str, str]:
        """Describe the job, for its first lines of output and for the report."""
        config = self.config
        sizes = [f"{len(self.training):,} training examples"]
        sizes += [f"{len(source):,} in {name}" for name, source in self.validation.items()] or ["no validation"]
        origin = ", ".join(training_paths(config)) or "built-in demo data, since data.train is not set"
        batch = f"{config.optimizer.accumulate} x " * (config.optimizer.accumulate > 1) + str(config.batch_size)
        padded = f", padded to divide among {self.devices.count} devices" * bool(config.batch_size % self.devices.count)
        epochs = self.steps / self.plan.steps_per_epoch
        return {
            "Devices": f"{self.devices}; {config.parallel}, {config.precision}",
            "Model": f"{config.recipe}, {weights.summarise(self._shapes['params'], self.optimizer.frozen)}",
            "Data": f"{', '.join(sizes)} ({origin})",
            "Length": f"{self.steps:,} steps of {batch} examples{padded} ({epochs:,.1f} epochs)",
        }

    def first_state(self) -> TrainState:
        """Return the state at step 0: fresh, with whatever fits from `init_from` laid over it."""
        seed = np.uint32(self.config.seed)
        sources = starts.named_starts(self.config)
        if not sources and (pretrained := self.recipe.pretrained()):
            sources = {"pretrained": pretrained}
        shardings = None if sources else self.devices.shardings(self._shapes)
        variables = self.devices.jit(lambda seed: self.recipe.init(weights.init_key(seed)), shardings)(seed)
        if sources:
            given = starts.starting_weights(self.recipe, jax.device_get(weights.by_path(variables)), sources)
            variables = self.devices.place(weights.as_variables(given))
        return self.devices.jit(self._create_state, self.devices.shardings(self.templates), donate=True)(
            variables, seed
        )

    def _check_data(self) -> None:
        contract.check_sources(self.recipe, self.training, self.validation)
        if not len(self.training):
            raise InputError("There are no training examples.")
        for section, criterion in self.criteria.items():
            name, _, metric = criterion.metric.partition("/")
            if section != "checkpoint" and not self.validation:
                raise InputError(f"{section}.metric is set, but there is no validation data to compute it on.")
            if metric and criterion.metric not in self.recipe.metrics and name not in list(self.validation)[1:]:
                raise InputError(f"{section}.metric is {criterion.metric!r}, but no further validation set is {name}.")
