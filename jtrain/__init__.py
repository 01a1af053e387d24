"""jtrain: one functional JAX training core, with a recipe for each model family.

    run = jtrain.train(jtrain.get_config("ocr", {"data.train": "lines.txt"}), "runs/ocr")
    jtrain.load("runs/ocr").predict("line.png")

The names in `__all__` are the whole public API, and submodules are private. They are imported on first use, so that
`jtrain --help` does not wait for JAX.
"""

import os
import sys

# `python -m` puts the working directory first on the path, where a downloaded `logging.py` or `jax_plugins/` would be
# run. So this comes before all other imports. In a checkout, that folder is where jtrain itself is found.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("jtrain.main", "-mjtrain.main"):
    _first = sys.path[0]
    if os.path.isdir(_first) and os.path.samefile(_first, ".") and _first != os.path.dirname(__path__[0]):
        del sys.path[0]

import importlib
from typing import TYPE_CHECKING, Any

from jtrain.errors import InputError, TrainingError

if TYPE_CHECKING:
    from jtrain.config.loading import default_config, get_config
    from jtrain.contract.recipe import Part, Recipe, Rounds, Step
    from jtrain.contract.terms import Term
    from jtrain.data.source import Source
    from jtrain.evaluation.loading import load
    from jtrain.evaluation.run import Run
    from jtrain.reporting.pictures import Gallery, Picture
    from jtrain.training.train import train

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
    "config.loading": ("default_config", "get_config"),
    "contract.recipe": ("Part", "Recipe", "Rounds", "Step"),
    "evaluation.loading": ("load",),
    "evaluation.run": ("Run",),
    "contract.terms": ("Term",),
    "training.train": ("train",),
    "data.source": ("Source",),
    "reporting.pictures": ("Gallery", "Picture"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"jtrain.{module}"), name)
    raise AttributeError(f"module 'jtrain' has no attribute {name!r}")
