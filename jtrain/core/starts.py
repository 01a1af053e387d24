"""What a new run starts from: earlier runs, for all of the model or for parts, or a file of weights."""

import os

from ml_collections import ConfigDict

from jtrain.core import run, weights
from jtrain.core.config import flatten
from jtrain.core.recipe import Assets, Recipe, Weights, find_recipe
from jtrain.data import hub
from jtrain.errors import InputError
from jtrain.runs.folder import RunFolder


def named_starts(config: ConfigDict) -> dict[str, str]:
    """Return the keys that name something to start from, with their values, in rising precedence."""
    values = flatten(config)
    return {key: values[key] for key in ("init_from", *find_recipe(config.recipe).start_keys) if values[key]}


def inherited_assets(config: ConfigDict) -> Assets:
    parts, inherited = find_recipe(config.recipe).start_keys, Assets()
    for key, source in named_starts(config).items():
        if key in parts or _is_folder(source):
            assets = RunFolder(source).read_record().assets
            inherited |= {name: assets[name] for name in assets if key not in parts or name in parts[key].assets}
    return inherited


def starting_weights(recipe: Recipe, fresh: Weights, starts: dict[str, str]) -> Weights:
    """Lay whatever fits from each of the `starts` over the fresh weights."""
    given: Weights = {}
    for key, source in starts.items():
        if part := recipe.start_keys.get(key):
            own = {path: x for path, x in run.load(source).weights().items() if path.split("/")[1] == part.module}
            if not own:
                raise InputError(f"{key} names {source}, which has no {part.module}.")
            given |= recipe.adapt_weights(own, RunFolder(source).read_record().assets, fresh)
        elif key == "init_from" and _is_folder(source):
            given |= recipe.adapt_weights(run.load(source).weights(), RunFolder(source).read_record().assets, fresh)
        elif recipe.starts_from_backbones:
            given |= recipe.import_weights(weights.read_pytorch(hub.weights_file(source)).tensors)
        else:
            given |= run.convert_original(recipe, weights.read_pytorch(source).tensors, source)
    return weights.warm_start(fresh, given, " and ".join(starts.values()))


def _is_folder(source: str) -> bool:
    return not (os.path.isfile(source) or hub.is_name(source))
