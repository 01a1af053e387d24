"""jtrain: one functional JAX training core, with a recipe for each model family.

These names are the whole public API. They load on first use, so that `jtrain --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jtrain.errors import InputError, TrainingError

if TYPE_CHECKING:
    from jtrain.core.config import default_config, get_config
    from jtrain.core.recipe import Part, Recipe, Rounds, Step
    from jtrain.core.run import Run, load
    from jtrain.core.terms import Term
    from jtrain.core.training import train
    from jtrain.data.source import Source
    from jtrain.runs.pictures import Gallery, Picture

__all__ = [
    "Gallery",
    "InputError",
    "Part",
    "Picture",
    "Recipe",
    "Rounds",
    "Run",
    "Source",
    "Step",
    "Term",
    "TrainingError",
    "default_config",
    "get_config",
    "load",
    "train",
]

_MODULES = {
    "core.config": ("default_config", "get_config"),
    "core.recipe": ("Part", "Recipe", "Rounds", "Step"),
    "core.run": ("Run", "load"),
    "core.terms": ("Term",),
    "core.training": ("train",),
    "data.source": ("Source",),
    "runs.pictures": ("Gallery", "Picture"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"jtrain.{module}"), name)
    raise AttributeError(f"module 'jtrain' has no attribute {name!r}")
