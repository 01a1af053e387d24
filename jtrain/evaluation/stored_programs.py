"""Which settings a recipe's compiled functions depend on, and the store that keeps them under those."""

import json
from collections.abc import Mapping
from typing import Any

from jtrain.contract import checks
from jtrain.contract.dataset_recipe import DatasetRecipe
from jtrain.contract.recipe import Recipe, Variables
from jtrain.runtime.compilation.program_store import ProgramStore
from jtrain.schema.keys import flatten

# The loop reads these on the host, or passes them to the step as arguments.
_NOT_COMPILED = {
    *("seed", "steps", "epochs", "batch_size", "log_every", "eval_every", "eval_examples", "max_skipped", "profile"),
    *("optimizer.learning_rate", "optimizer.weight_decay", "data.workers", "data.cache_gb", "log_to"),
}
_SECTIONS_NOT_COMPILED = ("hosts.", "checkpoint.", "plateau.", "early_stopping.")


def compiled_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a config's values that a built-in recipe's compiled functions may depend on."""
    return {
        name: value
        for name, value in values.items()
        if not (name in _NOT_COMPILED or name.startswith(_SECTIONS_NOT_COMPILED))
        # The other keys of `predict` are inputs and the names of files.
        and (isinstance(value, bool) or not name.startswith("predict."))
    }


def program_store(recipe: Recipe, function: str) -> ProgramStore | None:
    """Return the store for one of a recipe's functions. A user's recipe has none: its code could be anywhere."""
    if not (isinstance(recipe, DatasetRecipe) and type(recipe).__module__.startswith("jtrain.recipes.")):
        return None
    identity = json.dumps([function, compiled_values(flatten(recipe.config)), recipe.assets], sort_keys=True)
    return ProgramStore(identity, recipe.is_as_created)


def stored_variable_shapes(recipe: Recipe) -> Variables:
    """Return `checks.variable_shapes`, from the store if it is there."""
    store = program_store(recipe, "variable_shapes")
    return store.remember(lambda: checks.variable_shapes(recipe)) if store else checks.variable_shapes(recipe)
