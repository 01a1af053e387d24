"""Starting a new run from trained weights: from earlier runs, for the whole model or for parts, or from a file."""

import logging
import os
from collections.abc import Mapping

from jtrain.config.resolved import ResolvedConfig
from jtrain.contract.checks import variable_shapes
from jtrain.contract.recipe import Assets, Recipe
from jtrain.data.formats import hub
from jtrain.data.versions import DataVersions
from jtrain.errors import InputError, list_some
from jtrain.evaluation.loading import load
from jtrain.schema.keys import flatten
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.torch_import import read_pytorch
from jtrain.storage.weights import Weights, by_path, check_fit

logger = logging.getLogger(__name__)


def create_recipe(config: ResolvedConfig) -> Recipe:
    """Return the recipe for a new run, with the assets that it inherits from the runs that it starts from."""
    parts, inherited, holdout_version = config.recipe_class.start_keys, Assets(), DataVersions().holdout
    for key, source in config.warm_starts.items():
        if key in parts or _is_folder(source):
            record = RunFolder.for_reading(source).read_record()
            inherited |= {name: x for name, x in record.assets.items() if key not in parts or name in parts[key].assets}
            # If this run's data includes that run's, holding out other rows would validate on rows already trained on.
            if flatten(record.config).get("data.train"):
                holdout_version = min(holdout_version, record.versions.holdout)
    return config.create_recipe(None, inherited, DataVersions(holdout=holdout_version))


def starting_weights(recipe: Recipe, fresh: Weights, starts: Mapping[str, str]) -> Weights:
    """Replace each of the `fresh` weights that one of the `starts` has, with the same path and shape."""
    given: Weights = {}
    for key, source in starts.items():
        if (part := recipe.start_keys.get(key)) or (key == "init_from" and _is_folder(source)):
            loaded = {
                path: x for path, x in load(source).weights().items() if not part or path.split("/")[1] == part.module
            }
            if part and not loaded:
                raise InputError(f"{key} names {source}, which has no {part.module}.")
            given |= recipe.adapt_weights(loaded, RunFolder.for_reading(source).read_record().assets, fresh)
        elif recipe.starts_from_backbones:
            given |= recipe.import_weights(read_pytorch(hub.weights_file(source)).tensors)
        else:
            given |= convert_whole_model(recipe, read_pytorch(source).tensors, source)
    return _merge(fresh, given, " and ".join(starts.values()))


def convert_whole_model(recipe: Recipe, tensors: Weights, file: str) -> Weights:
    """Convert a PyTorch state dict that must fill all of the recipe's model."""
    imported, expected = recipe.import_weights(tensors), by_path(variable_shapes(recipe))
    check_fit(imported, expected, file, "Set the config's model keys to those that the weights were made with.")
    return {path: imported[path].astype(shape.dtype) for path, shape in expected.items()}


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


def _is_folder(source: str) -> bool:
    return not (os.path.isfile(source) or hub.is_repo_id(source))
