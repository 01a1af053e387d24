"""Warm starts from earlier runs, whose vocabularies may be smaller or in another order."""

import os
import re

from jtrain.config.loading import resolve_config
from jtrain.contract.recipe import Weights
from jtrain.errors import InputError
from jtrain.recipes.clevr import losses, programs
from jtrain.recipes.clevr.config import ClevrConfig
from jtrain.recipes.clevr.data.tokens import Vocabularies
from jtrain.schema.keys import build_section
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.weights import PARTIAL_FIT_REMEDY, check_fit, move_rows

_NEW_WORD_SCALE = 0.01
_PATHS_BY_VOCABULARY = {
    "words": r".*/encoder/embed/embedding",
    "functions": r"params/(engine/(first|second|attention)|generator/(decoder/embed|output))/\w+",
    "answers": r".*/mlp/output/\w+",
}
"""The parameters that have a row for each token. In an output layer's kernel the tokens are the columns."""


def check_start(settings: ClevrConfig) -> None:
    """Check the warm-start keys. REINFORCE needs a trained generator, and `encoder_only` a trained baseline."""
    if any(
        os.path.isfile(path or "") for path in (settings.init_from, settings.start.generator, settings.start.engine)
    ):
        raise InputError("A checkpoint has its own vocabulary. Run `jtrain import` on it, and start from that folder.")
    start = None
    if settings.init_from:
        values = resolve_config(RunFolder.for_reading(settings.init_from).read_record().config).values
        if values["recipe"] != settings.recipe:
            raise InputError(f"init_from names a run of the recipe {values['recipe']}.")
        start = build_section(ClevrConfig, values)
    if settings.train.encoder_only and not start:
        raise InputError("train.encoder_only needs a trained baseline. Name its run in init_from.")
    is_ready = {
        "generator": settings.start.generator or (start and start.has_generator),
        "engine": settings.train.engine or settings.start.engine or (start and start.has_engine),
    }
    for name in is_ready:
        if settings.uses_reinforce and not is_ready[name]:
            raise InputError(
                f"Joint training needs a trained {name}. Train one, as in `jtrain train --config=clevr_{name}`, and "
                f"name its run in --config.start.{name}."
            )


def adapt_weights(
    weights: Weights, old: Vocabularies, new: Vocabularies, fresh: Weights, settings: ClevrConfig
) -> Weights:
    """Move each token's parameters to its new id, and reset the REINFORCE baseline.

    A new word's embedding starts near zero, as in the original, unless `model.word_vectors` gave it one.
    """
    for name, pattern in _PATHS_BY_VOCABULARY.items():
        axes = {path: 1 if path.endswith("output/kernel") else 0 for path in fresh if re.fullmatch(pattern, path)}
        if name == "words" and not settings.model.word_vectors:
            fresh = fresh | {path: fresh[path] * _NEW_WORD_SCALE for path in axes}
        weights = move_rows(weights, fresh, axes, getattr(old, name).tokens, getattr(new, name).tokens)
    # Only the functions with two inputs have a row in the merging layer.
    was, now = ([token for token in side.functions.tokens if programs.arity(token) == 2] for side in (old, new))
    weights = move_rows(weights, fresh, {"params/engine/merge/kernel": 0, "params/engine/merge/bias": 0}, was, now, 0)
    weights = _shared_networks(weights, fresh, settings.partial_start)
    return weights | {path: x for path, x in fresh.items() if path.startswith(losses.REINFORCE)}


def _shared_networks(weights: Weights, fresh: Weights, may_fit_in_part: bool) -> Weights:
    """Keep the networks that both models have. Each must fit entirely, since half of one is no use as a start."""
    networks = {path.split("/")[1] for path in weights} & {path.split("/")[1] for path in fresh}
    if not networks:
        raise InputError("The run to start from has none of this model's networks.")
    found, wanted = ({path: side[path] for path in side if path.split("/")[1] in networks} for side in (weights, fresh))
    if not may_fit_in_part:
        check_fit(found, wanted, "The run to start from", PARTIAL_FIT_REMEDY)
    return found
