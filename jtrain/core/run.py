"""A trained model: loaded from a run or an export, imported from PyTorch, and exported."""

import functools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from jtrain.core import checkpoints, contract, hosts, runtime, weights
from jtrain.core.config import ConfigLike, flatten, for_saving, get_config, path_keys
from jtrain.core.defaults import INFERENCE_KEYS, is_under
from jtrain.core.devices import Devices
from jtrain.core.evaluation import Evaluator
from jtrain.core.ranking import Criterion
from jtrain.core.recipe import Recipe, Variables, Weights, find_recipe
from jtrain.errors import InputError, TrainingError
from jtrain.runs.folder import PathLike, RunFolder, RunRecord, json_line, write_whole

logger = logging.getLogger(__name__)


class Run:
    """A model with its config and assets. `jtrain.train` and `jtrain.load` make one."""

    def __init__(
        self, recipe: Recipe, variables: Variables, step: int | None, evaluator: Evaluator, data: Mapping[str, str]
    ) -> None:
        """`data` has the fingerprints that the validation sets are expected to have still."""
        self._recipe, self._variables, self._evaluator, self._data = recipe, variables, evaluator, data
        self.config: ConfigDict = recipe.config
        self.step = step
        """The checkpoint's step; None for exported or imported weights."""

    def predict(self, inputs: Any) -> list[dict[str, Any]]:
        """Return the rows that `jtrain predict` prints, for one input or several."""
        is_one = isinstance(inputs, str | bytes | os.PathLike | np.ndarray | Mapping) or not isinstance(
            inputs, Iterable
        )
        return list(self.stream([inputs] if is_one else inputs))

    def stream(self, inputs: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """Yield the rows of `predict` as they are ready, without holding all inputs in memory."""
        with contract.in_own_terms(type(self._recipe)):
            yield from self._recipe.predict(inputs, functools.partial(self._evaluator.infer, self._variables))

    def evaluate(self, predictions: PathLike | None = None) -> dict[str, float]:
        """Score all of the validation data. `predictions` names a file for each example's result, as JSON Lines."""
        with contract.in_own_terms(type(self._recipe)):
            return self._evaluate(predictions)

    def _evaluate(self, predictions: PathLike | None) -> dict[str, float]:
        sources = self._recipe.validation_data()
        if not sources:
            raise InputError("This run has no validation data. Name some with --config.data.valid.")
        for name, source in sources.items():
            if name in self._data and self._data[name] != source.fingerprint():
                logger.warning("The %s data has changed since training. It may now hold training examples.", name)
        evaluation = self._evaluator.evaluate(self._variables, sources, itemise=predictions is not None)
        if predictions is not None and evaluation.results:
            hosts.on_first(lambda: _write_results(predictions, evaluation.results))
        return evaluation.metrics

    def weights(self) -> Weights:
        """Return the variables as NumPy arrays, under the paths that an export uses."""
        whole = Devices(self.config).jit(lambda variables: variables)(self._variables)
        return jax.device_get(weights.by_path(whole))

    def export(self, folder: PathLike) -> None:
        """Write all that `jtrain.load` needs, nothing of training, and programs that run without jtrain."""
        target, tensors = RunFolder(folder), self.weights()
        _write_weights(target, self._recipe, tensors)
        for name, content in self._recipe.programs(tensors):
            logger.info("Wrote %s.", target.write(name, content))


def load(
    folder: PathLike,
    *,
    checkpoint: Literal["best", "latest"] = "best",
    overrides: Mapping[str, Any] | None = None,
) -> Run:
    """Open a run or an export. `overrides` may change data, decoding, batch and device keys, by their dotted names."""
    if checkpoint not in ("best", "latest"):
        raise InputError(f"checkpoint is {checkpoint!r}, but must be best or latest.")
    source = RunFolder(folder)
    record = source.read_record()
    config = get_config(record.config, overrides)
    recipe_class = find_recipe(config.recipe)
    saved, changed = flatten(get_config(record.config)), flatten(config)
    for key in overrides or {}:
        if changed[key] != saved[key] and (key in recipe_class.fixed_keys or not is_under(key, INFERENCE_KEYS)):
            raise InputError(f"{key} was settled when the model was trained, and cannot be changed now.")
    runtime.start(config)
    recipe, devices = recipe_class(config, record.assets), Devices(config)
    recipe.folder = source
    shapes, step = weights.variable_shapes(recipe), None
    if source.weights_file.exists():
        tensors = weights.read_safetensors(source.weights_file)
        weights.check_fit(tensors, weights.by_path(shapes), source.weights_file, "Export or import it again.")
        variables = devices.place(weights.as_variables(tensors))
    else:
        criterion = Criterion.named_by(recipe, "checkpoint") if checkpoint == "best" else None
        variables, step = checkpoints.read_weights(source, devices.templates(shapes), criterion)
    names_other_data = any(changed[key] != saved[key] for key in path_keys(config.recipe))
    return Run(recipe, variables, step, Evaluator(recipe, devices), {} if names_other_data else record.data)


def import_weights(config: ConfigLike, files: Sequence[str], workdir: PathLike) -> None:
    """Turn a PyTorch original's weights into a folder that `load` and `init_from` take. Later files win."""
    config = get_config(config)
    runtime.start(config)
    originals, recipe_class = [*map(weights.read_pytorch, files)], find_recipe(config.recipe)
    keys, assets = recipe_class.translate_checkpoints([original.notes for original in originals])
    recipe = recipe_class(get_config(config, keys), None, assets)
    tensors = {name: tensor for original in originals for name, tensor in original.tensors.items()}
    _write_weights(RunFolder(workdir), recipe, convert_original(recipe, tensors, " with ".join(files)))


def convert_original(recipe: Recipe, tensors: Weights, file: str) -> Weights:
    imported = recipe.import_weights(tensors)
    expected = weights.by_path(weights.variable_shapes(recipe))
    weights.check_fit(imported, expected, file, "Set the config's model keys to those that the weights were made with.")
    return {path: imported[path].astype(shape.dtype) for path, shape in expected.items()}


def _write_results(file: PathLike, rows: Iterable[dict[str, Any]]) -> None:
    """The scores are worth having even where the folder is read-only."""
    content = "".join(json_line(row) + "\n" for row in rows).encode(errors="backslashreplace")
    try:
        write_whole(epath.Path(os.path.expanduser(file)), content)
    except TrainingError as error:
        cause = getattr(error.__cause__, "strerror", error.__cause__)
        logger.warning("Cannot write %s (%s). Name another file with --predictions.", file, cause)
    else:
        logger.info("Wrote each example's result to %s.", file)


def _write_weights(folder: RunFolder, recipe: Recipe, tensors: Weights) -> None:
    # Writing the same weights again is harmless. Any others may be somebody's only copy.
    content = weights.to_safetensors(tensors)
    is_repeat = folder.weights_file.exists() and folder.weights_file.read_bytes() == content
    if not is_repeat and (folder.weights_file.exists() or folder.config_file.exists()):
        raise InputError(f"{folder} already holds another model. Name a new folder, or delete that one.")
    write_whole(folder.weights_file, content)
    folder.write_record(RunRecord(for_saving(recipe.config), recipe.assets))
    logger.info("Wrote %d tensors to %s.", len(tensors), folder)
