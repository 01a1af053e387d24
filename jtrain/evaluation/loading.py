"""Opening a trained model: one of a run's checkpoints, an average of several, or an export."""

import dataclasses
import functools
import logging
import math
import numbers
import os
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jtrain.config.loading import resolve_config
from jtrain.config.resolved import ResolvedConfig
from jtrain.contract import checks
from jtrain.contract.annotations import checked_annotations
from jtrain.contract.recipe import Recipe
from jtrain.errors import InputError
from jtrain.evaluation.evaluator import Evaluator
from jtrain.runtime import hosts
from jtrain.runtime.devices import Devices
from jtrain.runtime.mesh import model_sizes
from jtrain.schema.keys import flatten
from jtrain.storage import pretrained, weights
from jtrain.storage.checkpoints import reader as checkpoints
from jtrain.storage.checkpoints.ranking import Criterion
from jtrain.storage.outputs import SparingFolder
from jtrain.storage.run_folder import RunFolder, RunRecord
from jtrain.storage.weights import Variables

logger = logging.getLogger(__name__)

Choice = Literal["best", "latest"] | int
"""Which checkpoint to open. A number is its step."""


class TrainedModel(NamedTuple):
    """All that scoring and predicting need."""

    config: ResolvedConfig
    record: RunRecord
    evaluator: Evaluator
    variables: Variables
    step: int | None
    """None unless the variables are those of one checkpoint."""


def stored_config(record: RunRecord, overrides: Mapping[str, Any] | None = None) -> ResolvedConfig:
    """Return a trained model's config with the user's changes, unless training has fixed one of those keys."""
    config = resolve_config(record.config, overrides)
    if overrides:
        # A user's recipe may have moved since the run was trained, as from a notebook to a module.
        moved = {"recipe": overrides["recipe"]} if "recipe" in overrides else {}
        check_changes(resolve_config(record.config, moved), config, record)
    return config


def check_changes(before: ResolvedConfig, config: ResolvedConfig, record: RunRecord) -> None:
    """Refuse a trained model's new `config` if it changes a key that training fixed."""
    for name, value in config.values.items():
        may_change = config.keys[name].in_eval or name in record.left_out
        if value != before.values.get(name) and not may_change:
            raise InputError(f"{name} was fixed when the model was trained, and cannot be changed now.")


def open_model(
    folder: RunFolder, overrides: Mapping[str, Any] | None = None, choice: Choice = "best", average: int | None = None
) -> TrainedModel:
    """Read a model's config, assets and variables. The arguments are those of `jtrain.load`."""
    choice = _checked_choice(folder, choice, average)
    record = folder.read_record()
    config = stored_config(record, overrides)
    hosts.connect(config.settings.hosts)
    recipe = config.create_recipe(record.assets, rules=record.rules)
    recipe.folder = SparingFolder(folder.name)
    is_pretrained = folder.name.startswith(os.path.join(pretrained.FOLDER, ""))
    model = _stored_model(folder, recipe) if is_pretrained else checks.abstract_model(recipe)
    devices = devices_for(recipe, model, record)
    templates = devices.templates(model.shapes)
    step = None
    if folder.weights_file.exists():
        if isinstance(choice, int) or average:
            raise InputError(f"{folder} holds one set of exported or imported weights, and has no checkpoints.")
        variables = devices.place(_read_export(folder, templates))
    elif average:
        variables = _read_average(folder, templates, config.criterion("checkpoint", recipe), average, devices)
    elif isinstance(choice, int):
        step = choice
        variables = checkpoints.read_weights_at(folder, step, templates)
    else:
        criterion = config.criterion("checkpoint", recipe) if choice == "best" else None
        variables, step = checkpoints.read_weights(folder, templates, criterion)
    evaluator = Evaluator(recipe, devices, config.settings.batch_size_on(devices.batch_shards))
    return TrainedModel(config, record, evaluator, variables, step)


def devices_for(recipe: Recipe, model: checks.AbstractModel, record: RunRecord) -> Devices:
    """Return the devices to open a trained model on. The `model` axis that it was trained with is cut to suit them."""
    settings = recipe.settings
    if settings.mesh.model == flatten(record.config).get("mesh.model"):
        # Any weight that divided among the trained length divides among this one.
        size = max(size for size in model_sizes(jax.devices()) if settings.mesh.model % size == 0)
        settings = dataclasses.replace(settings, mesh=dataclasses.replace(settings.mesh, model=size))
    return Devices(settings, per_device=recipe.per_device, annotations=lambda: model.annotations)


def _stored_model(folder: RunFolder, recipe: Recipe) -> checks.AbstractModel:
    """The weights that come with jtrain fit their model, so a tenth of a second need not go on tracing it."""
    tensors = weights.read_safetensors(folder.weights_file)
    shapes = {
        path: jax.ShapeDtypeStruct(x.shape, np.float32 if x.dtype == np.float16 else x.dtype)
        for path, x in tensors.items()
    }
    variables = weights.as_variables(shapes)
    return checks.AbstractModel(variables, checked_annotations(variables, {}, recipe.settings.mesh))


def _checked_choice(folder: RunFolder, choice: Any, average: Any) -> Choice:
    if _is_whole(choice) or (isinstance(choice, str) and choice.isdecimal()):
        choice = int(choice)
    elif choice not in ("best", "latest"):
        raise InputError(f"checkpoint is {choice!r}, but must be best, latest or a step.")
    if folder.step is not None:
        if choice not in ("best", folder.step):
            raise InputError(f"Two checkpoints are named: {choice}, and {folder}@{folder.step}. Leave one out.")
        choice = folder.step
    if average is not None:
        if not _is_whole(average) or average < 1:
            raise InputError(f"average is {average!r}, but must be a whole number, 1 or more.")
        if choice != "best":
            raise InputError(f"average takes the best checkpoints, so it cannot go with the checkpoint {choice}.")
    return choice


def _is_whole(value: Any) -> bool:
    """A state's `step` is an array."""
    if isinstance(value, jax.Array | np.ndarray):
        return value.shape == () and jnp.issubdtype(value.dtype, jnp.integer)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _read_export(folder: RunFolder, templates: Variables) -> Variables:
    tensors = weights.read_safetensors(folder.weights_file)
    expected = weights.by_path(templates)
    weights.check_fit(tensors, expected, folder.weights_file, "Export or import it again.")
    # A pretrained model is stored in 16 bits, to keep the package small.
    tensors = {path: x.astype(expected[path].dtype) if x.dtype == np.float16 else x for path, x in tensors.items()}
    return weights.as_variables(tensors)


def best_steps(folder: RunFolder, criterion: Criterion, count: int, option: str) -> list[int]:
    """Return the steps of a run's best checkpoints, best first. `option` names what has asked for `count` of them."""
    metrics = checkpoints.saved_metrics(folder)
    scored = {step: found for step, found in metrics.items() if math.isfinite(criterion.cost(found))}
    steps = criterion.rank(scored or metrics)[:count]
    if len(steps) < count:
        kind = f"checkpoints with a {criterion.metric}" if scored else "checkpoints"
        raise InputError(
            f"{option} is {count}, but the {kind} that {folder} has kept number {len(steps)}. "
            "checkpoint.keep says how many a run keeps."
        )
    return steps


def _read_average(
    folder: RunFolder, templates: Variables, criterion: Criterion, count: int, devices: Devices
) -> Variables:
    """Average the parameters and BatchNorm's statistics. All else, such as tuned thresholds, is the best one's."""
    steps = best_steps(folder, criterion, count, "average")
    logger.info("Averaging the checkpoints of steps %s.", ", ".join(map(str, steps)))
    read = functools.partial(checkpoints.read_weights_at, folder, templates=templates)
    best = weights.by_path(devices.fetch_weights(read(steps[0])))
    sums = {path: x.astype(np.float64) for path, x in best.items() if _is_averaged(path, x)}
    for step in steps[1:]:
        other = weights.by_path(devices.fetch_weights(read(step)))
        for path in sums:
            sums[path] += other[path]
    means = {path: (total / count).astype(best[path].dtype) for path, total in sums.items()}
    return devices.place(weights.as_variables(best | means))


def _is_averaged(path: str, weight: np.ndarray) -> bool:
    return path.startswith(("params/", "batch_stats/")) and jnp.issubdtype(weight.dtype, jnp.floating)
