"""Adapts trained parameters to another list of categories, so that a warm start keeps each category's meaning."""

import logging

from jtrain.errors import list_some
from jtrain.recipes.layout.config import ModelConfig
from jtrain.recipes.layout.data.grid import FIRST_CLASS
from jtrain.storage.weights import Weights, move_rows

logger = logging.getLogger(__name__)


def move_class_rows(weights: Weights, fresh: Weights, old: list[str], new: list[str], config: ModelConfig) -> Weights:
    """Move the rows of every parameter with a class axis from the order of the `old` categories to that of the `new`.

    A new category keeps its rows from `fresh`. A parameter whose size differs for another reason is left out.
    """
    if added := [name for name in new if name not in old]:
        logger.warning("These categories are new, so their parameters start fresh: %s", list_some(added))
    weights, classes = dict(weights), (old, new)
    # With `additions`, the what-decoder's one-hot class input is followed by a count for each category. A category's
    # name cannot contain a line break, so the names of the counts differ from those of the categories.
    history = [[*x, *(f"{name}\ncount" for name in x)] if config.additions else x for x in classes]
    # `offset` is the width of the features that come before the one-hot class in a concatenated input.
    for path, axis, offset, (before, after) in (
        ("params/canvas/stem", 2, 0, classes),
        ("params/what/words/kernel", 0, config.decoder_hidden, history),
        ("params/what/hidden/kernel", 0, config.decoder_hidden, history),
        ("params/what/output/kernel", 1, 0, classes),
        ("params/what/output/bias", 0, 0, classes),
        ("params/inventory/kernel", 1, 0, classes),
        ("params/inventory/bias", 0, 0, classes),
        ("params/where/words/kernel", 0, 0, classes),
        ("params/where/convs_0/kernel", 2, config.decoder_hidden, classes),
    ):
        given = weights.pop(path, None)
        if path not in fresh:
            continue
        if given is not None and given.shape[axis] - len(before) == fresh[path].shape[axis] - len(after):
            weights |= move_rows({path: given}, fresh, {path: axis}, before, after, offset + FIRST_CLASS)
    return weights
