"""Starting a new run from trained weights: from earlier runs, for the whole model or for parts, or from a file."""

import logging
import os
from collections.abc import Mapping, Sequence

from jtrain.config.exporting import had_path
from jtrain.config.resolved import ResolvedConfig
from jtrain.contract.checks import variable_shapes
from jtrain.contract.recipe import Assets, Part, Recipe
from jtrain.data.formats import hub
from jtrain.data.rules import Rules
from jtrain.errors import InputError, list_some
from jtrain.evaluation.loading import open_model
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.torch_import import read_pytorch
from jtrain.storage.weights import PARTIAL_FIT_REMEDY, Weights, by_path, check_fit

logger = logging.getLogger(__name__)


def create_recipe(config: ResolvedConfig) -> Recipe:
    """Return the recipe for a new run, with the assets that it inherits from the runs that it starts from."""
    parts = config.recipe_class.start_keys
    inherited = Assets()
    rules = Rules()
    for key, source in config.warm_starts.items():
        if _is_run(source, parts.get(key)):
            record = RunFolder.for_reading(source).read_record()
            inherited |= {name: x for name, x in record.assets.items() if key not in parts or name in parts[key].assets}
            # If this run's data includes that run's, holding out other rows would validate on rows already trained on.
            if had_path(record, "data.train"):
                rules = record.rules.hand_down(rules)
    return config.create_recipe(None, inherited, rules)


def starting_weights(recipe: Recipe, fresh: Weights, starts: Mapping[str, str]) -> Weights:
    """Replace the `fresh` weights by those of the `starts`, and refuse a start that fits only in part."""
    given: Weights = {}
    to_fill: set[str] = set()
    for key, source in starts.items():
        part = recipe.start_keys.get(key)
        if key != "pretrained" and _is_run(source, part):
            model = open_model(RunFolder.for_reading(source))
            loaded = _select(by_path(model.evaluator.devices.fetch_weights(model.variables)), part)
            if part and not loaded:
                raise InputError(f"{key} names {source}, which has no {part.module}.")
            adapted = recipe.adapt_weights(loaded, model.record.assets, fresh)
            given |= adapted
            to_fill.update(_select(fresh, part), adapted)
        elif part and part.convert:
            converted = part.convert(recipe, read_pytorch(source).tensors)
            given |= converted
            to_fill.update(_select(fresh, part), converted)
        elif recipe.starts_from_backbones:
            imported = recipe.import_weights(read_pytorch(hub.weights_file(source)).tensors)
            given |= imported
            # A recipe that names no new modules has said only that a backbone lacks some of its model.
            to_fill.update(fresh if recipe.new_modules else fresh.keys() & imported.keys())
        else:
            given |= convert_whole_model(recipe, read_pytorch(source).tensors, source)
    sources = " and ".join(starts.values())
    if not recipe.config.partial_start:
        _check_whole_fit(fresh, given, [path for path in sorted(to_fill) if _must_fit(recipe, path)], sources)
    return _merge(fresh, given, sources)


def convert_whole_model(recipe: Recipe, tensors: Weights, file: str) -> Weights:
    """Convert a PyTorch state dict that must fill all of the recipe's model."""
    imported, expected = recipe.import_weights(tensors), by_path(variable_shapes(recipe))
    check_fit(imported, expected, file, "Set the config's model keys to those that the weights were made with.")
    return {path: imported[path].astype(shape.dtype) for path, shape in expected.items()}


def _select(weights: Weights, part: Part | None) -> Weights:
    if part is None:
        return weights
    modules = {part.module, *part.companions}
    return {path: x for path, x in weights.items() if path.partition("/")[2].partition("/")[0] in modules}


def _must_fit(recipe: Recipe, path: str) -> bool:
    """Other collections, such as a table of pseudo-labels, may be sized by the data. They are no part of a layer."""
    collection, _, below = path.partition("/")
    is_new = any(f"{below}/".startswith(f"{module}/") for module in recipe.new_modules)
    return collection in ("params", "batch_stats") and not is_new


def _check_whole_fit(fresh: Weights, given: Weights, paths: Sequence[str], source: str) -> None:
    found = {path: given[path] for path in paths if path in given}
    expected = {path: fresh[path] for path in paths if path in fresh}
    check_fit(found, expected, source, PARTIAL_FIT_REMEDY)


def _merge(fresh: Weights, given: Weights, source: str) -> Weights:
    taken = {x: given[x].astype(fresh[x].dtype) for x in fresh if x in given and given[x].shape == fresh[x].shape}
    if not taken:
        raise InputError(f"None of the weights in {source} fits this model. Use the config that made them.")
    logger.info("Starting from %s: took %d of %d tensors.", source, len(taken), len(fresh))
    if missing := [path for path in fresh if path not in taken]:
        logger.warning("These start fresh, since %s lacks them or has another shape: %s", source, list_some(missing))
    if unused := [path for path in given if path not in fresh]:
        logger.warning("These are not in this model, and were left out: %s", list_some(unused))
    return fresh | taken


def _is_run(source: str, part: Part | None) -> bool:
    if part:
        return not (part.convert and os.path.isfile(source))
    return not (os.path.isfile(source) or hub.is_repo_id(source))
