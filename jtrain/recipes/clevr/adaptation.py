"""Starting from earlier runs, whose vocabularies may be smaller or in another order."""

import os
import re

from ml_collections import ConfigDict

from jtrain.core.config import get_config
from jtrain.core.recipe import Weights
from jtrain.core.starts import named_starts
from jtrain.core.weights import check_fit, move_token_rows
from jtrain.errors import InputError
from jtrain.recipes.clevr.defaults import has_engine, has_generator, reinforces
from jtrain.recipes.clevr.model import Vocabularies
from jtrain.recipes.clevr.programs import arity
from jtrain.runs.folder import RunFolder

_NEW_ROW_SCALE = 0.01
_MODULE_TABLE = re.compile(r"params/engine/(first|second|attention)/\w+")


def check_starts(config: ConfigDict) -> None:
    """Refuse a training that would rest on a network with random weights."""
    if any(map(os.path.isfile, named_starts(config).values())):
        raise InputError("A checkpoint has its own vocabulary. Run `jtrain import` on it, and start from that folder.")
    start = config.init_from and get_config(RunFolder(config.init_from).read_record().config)
    if start and start.recipe != config.recipe:
        raise InputError(f"init_from names a run of the recipe {start.recipe}.")
    if config.train.encoder_only and not start:
        raise InputError("train.encoder_only needs a trained baseline. Name its run in init_from.")
    needed = {"generator": has_generator} | ({} if config.train.engine else {"engine": has_engine})
    for name, is_in in needed.items() if reinforces(config) else ():
        if not (config.start[name] or (start and is_in(start))):
            raise InputError(
                f"Joint training needs a trained {name}. Train one, as in `jtrain train --config=clevr_{name}`, and "
                f"name its run in --config.start.{name}."
            )


def adapt(weights: Weights, old: Vocabularies, new: Vocabularies, fresh: Weights, has_word_vectors: bool) -> Weights:
    """Each token keeps its weights. A new word starts near zero, as in the original, unless it has a given vector."""
    embeddings = [path for path in fresh if path.endswith("encoder/embed/embedding")]
    tables = [path for path in fresh if _MODULE_TABLE.fullmatch(path)]
    axes = {
        "words": dict.fromkeys(embeddings, 0),
        "functions": dict.fromkeys([*tables, "params/generator/decoder/embed/embedding"], 0) | _outputs("generator"),
        "answers": _outputs("engine/mlp") | _outputs("baseline/mlp"),
    }
    fresh = fresh | {path: fresh[path] * _NEW_ROW_SCALE for path in embeddings if not has_word_vectors}
    for name, own in axes.items():
        weights = move_token_rows(weights, fresh, own, getattr(old, name), getattr(new, name))
    was, now = ([token for token in side.functions.tokens if arity(token) == 2] for side in (old, new))
    for path in [path for path in weights.keys() & fresh.keys() if path.startswith("params/engine/merge/")]:
        if weights[path].shape[1:] == fresh[path].shape[1:]:
            table, weights[path] = weights[path], fresh[path].copy()
            for token in set(was) & set(now):
                weights[path][now.index(token)] = table[was.index(token)]
    return _whole_networks(weights, fresh)


def _outputs(path: str) -> dict[str, int]:
    return {f"params/{path}/output/kernel": 1, f"params/{path}/output/bias": 0}


def _whole_networks(weights: Weights, fresh: Weights) -> Weights:
    """Half of a trained network is no better a start than none, and worse if it is then frozen."""
    networks = {path.split("/")[1] for path in weights} & {path.split("/")[1] for path in fresh}
    if not networks:
        raise InputError("The run to start from has none of this model's networks.")
    found, wanted = ({path: side[path] for path in side if path.split("/")[1] in networks} for side in (weights, fresh))
    check_fit(found, wanted, "The run to start from", "Set the model keys to those in its config.json.")
    return found
