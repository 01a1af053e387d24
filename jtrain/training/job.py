"""`Job`: the recipe, data, optimiser and first state that a config describes."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jtrain.config.loading import ConfigLike, resolve_config
from jtrain.config.resolved import ResolvedConfig
from jtrain.contract import checks
from jtrain.contract.recipe import Rounds
from jtrain.errors import InputError
from jtrain.evaluation.evaluator import Evaluator
from jtrain.runtime.compilation.program import Program
from jtrain.runtime.devices import Devices
from jtrain.schema.core import Config
from jtrain.schema.durations import exact_steps, in_seconds, is_in_epochs
from jtrain.storage.checkpoints.reader import Checkpoint
from jtrain.storage.run_folder import RunRecord
from jtrain.storage.weights import as_variables, by_path
from jtrain.training import warm_start
from jtrain.training.optimizers.building import Optimizer, build_optimizer
from jtrain.training.state import TrainState, state_at_start
from jtrain.training.steps import train_step
from jtrain.training.training_data import TrainingData, check_demo_is_meant, settle_batch_size

# An estimate of how many initial values take as long to draw unoptimised as optimising their program would.
_MAX_UNOPTIMISED_SIZE = 30_000_000


class Job:
    """Everything that the loop needs. It writes nothing.

    Making a new run's job reads and checks the data. A saved run's reads it when it is first needed, so that its state
    can be opened without it.

    Args:
        config: What to train.
        saved: The record of the run that this one goes on from, if any.
        check_start: Whether a new run is refused if it lacks its warm start or its `data.train`. A preview is not.
        devices: The devices to use, if not all that JAX finds. They may be ones that can only compile.
    """

    def __init__(
        self,
        config: ConfigLike | ResolvedConfig,
        saved: RunRecord | None = None,
        check_start: bool = True,
        devices: Sequence[Any] = (),
    ) -> None:
        config = resolve_config(config)
        per_device = config.recipe_class.is_per_device(config.settings)
        self.devices = Devices(config.settings, devices, per_device, lambda: self._model.annotations)
        self.config = config = settle_batch_size(config, self.devices.batch_shards, saved)
        self.settings = config.settings
        self.saved = saved
        if saved:
            self.recipe = config.create_recipe(saved.assets, rules=saved.rules)
        else:
            self.recipe = warm_start.create_recipe(config)
        if check_start and not saved:
            check_demo_is_meant(config, self.recipe)
            self.recipe.check_start()
        self.criteria = {section: config.criterion(section, self.recipe) for section in self.settings.watched_metrics}
        self.evaluator = Evaluator(self.recipe, self.devices, self.settings.batch_size)
        if not saved:
            _ = self.data, self.templates
            checks.check_config_is_unchanged(self.recipe, config.values)

    @functools.cached_property
    def data(self) -> TrainingData:
        return TrainingData(self.config, self.recipe, self.devices, self.saved)

    @functools.cached_property
    def steps(self) -> int:
        """The step at which the run ends."""
        return self.length_of(self.settings)

    @functools.cached_property
    def rounds(self) -> Rounds | None:
        """The recipe's rounds, with their length in steps."""
        rounds = self.recipe.rounds()
        return rounds._replace(steps=round(self._in_steps(rounds.steps, self.steps))) if rounds else None

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        if self.rounds and self.rounds.reset_optimizer:
            origin, length = 0, int(self.rounds.steps)
        else:
            origin = self._schedule_origin
            length = self.steps - origin
        params = self._model.shapes["params"]
        return build_optimizer(
            self.settings.optimizer.at_batch(self.settings.examples_per_update),
            params,
            length,
            self.recipe.frozen(by_path(params)),
            functools.partial(checks.checked_optimizer, self.recipe),
            self.recipe.run_rules.is_strict,
            in_steps=lambda duration: round(self._in_steps(duration, length)),
            origin=origin,
            depths=self.recipe.layer_depths(by_path(params)),
        )

    @functools.cached_property
    def templates(self) -> TrainState:
        """The state's shapes, each with its sharding."""
        create = functools.partial(state_at_start, job=self)
        hyperparameters = self.optimizer.hyperparameters  # Building the optimiser must not be traced.
        return self.devices.templates(jax.eval_shape(create, self._model.shapes, np.uint32(0), hyperparameters))

    def length_of(self, settings: Config) -> int:
        """Return the last step: by `steps` or `epochs`, the sooner if both are set, or else the recipe's."""
        ends = [] if settings.steps is None else [settings.steps]
        if settings.epochs is not None:
            ends.append(self.data.plan.origin + settings.epochs * self.data.plan.steps_per_epoch)
        if ends:
            return min(ends)
        steps = self.recipe.default_steps(self.data.training)
        if not steps:
            raise InputError("The config sets no length. Give --config.steps or --config.epochs.")
        return steps

    def is_due(self, interval: int | str, step: int) -> bool:
        """Tell whether an interval, such as `eval_every`, ends with this step. One of 0, or a time, never does."""
        return self.next_due(interval, step - 1) == step

    def next_due(self, interval: int | str, step: int) -> float:
        """Return the first step after this one with which an interval ends, or infinity."""
        if not interval or in_seconds(interval):
            return math.inf
        length = self._in_steps(interval, self.steps)
        origin = self.data.plan.origin if is_in_epochs(interval) else 0
        passed = (step - origin) // length
        return origin + math.ceil((passed + 1) * length)

    def record(self) -> RunRecord:
        """Return what the run folder stores about this job."""
        data = self.data
        return RunRecord(
            self.config.for_saving(),
            self.recipe.assets,
            data.fingerprints,
            self.recipe.run_rules,
            place_in_data=data.place,
            trims_batches=data.trims_batches,
        )

    def first_state(self) -> TrainState:
        """Return the state at step 0: fresh variables, of which a warm start replaces all that it can."""
        seed = np.uint32(self.settings.seed)
        starts = self.config.warm_starts
        if not starts and (pretrained := self.recipe.pretrained()):
            starts = {"pretrained": pretrained}
        from_files = self.recipe.initial_weights()
        shardings = self.devices.shardings(self._model.shapes)
        optimise = sum(x.size for x in jax.tree.leaves(self._model.shapes)) > _MAX_UNOPTIMISED_SIZE
        init = functools.partial(checks.checked_init, self.recipe)
        variables = self.devices.jit(init, shardings, optimise=optimise)(seed)
        if starts or from_files:
            weights = by_path(self.devices.fetch_weights(variables)) | from_files
            del variables  # The devices may have no room for two copies.
            if starts:
                weights = warm_start.starting_weights(self.recipe, weights, starts)
            variables = self.devices.place(as_variables(weights))
        complete = functools.partial(state_at_start, job=self)
        create = self.devices.jit(complete, self.devices.shardings(self.templates), donate=True, optimise=optimise)
        return create(variables, seed, self.optimizer.hyperparameters)

    def restored_state(self, checkpoint: Checkpoint) -> TrainState:
        """Return the state that a checkpoint holds, with this config's seed and hyperparameters."""
        state = checkpoint.training.with_variables(checkpoint.weights).swap_ema()
        seed, hyperparameters = self.devices.place((np.uint32(self.settings.seed), self.optimizer.hyperparameters))
        return state.replace(seed=seed, hyperparameters=hyperparameters)

    def training_program(self) -> Program:
        """Return `train_step`, compiled for each shape as it is needed, for batches from `put_for_training`."""
        return self.devices.training_program(train_step, self.templates)

    @functools.cached_property
    def _model(self) -> checks.AbstractModel:
        return checks.abstract_model(self.recipe)

    @property
    def _schedule_origin(self) -> int:
        """A schedule that counts epochs keeps its place in them, though a branch may have changed their steps."""
        if not (self.saved and self.saved.place_in_data):
            return 0
        optimizer = self.settings.optimizer
        durations = [x for keys in (optimizer, *map(optimizer.for_group, optimizer.groups)) for x in keys.durations]
        counts_epochs = self.settings.epochs is not None or any(map(is_in_epochs, durations))
        return self.data.plan.origin if counts_epochs else 0

    def _in_steps(self, duration: int | str, run: int) -> Fraction:
        return exact_steps(duration, run, lambda: self.data.plan.steps_per_epoch)
