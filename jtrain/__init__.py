"""jtrain: one functional JAX training core, with a recipe for each model family.

>>> run = jtrain.train(jtrain.get_config("xor", {"steps": 100}), "runs/first")
>>> jtrain.load("runs/first").predict("0,1")[0]["class"]
'different'

The public API is the `__all__` of this package, and those of `jtrain.data`, `jtrain.nn` and `jtrain.schema`. All other
modules are private.
"""

import os
import sys

# `python -m` puts the working directory first on the path, where a downloaded `logging.py` or `jax_plugins/` would be
# run. So this comes before all other imports. In a checkout, that folder is where jtrain itself is found.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("jtrain.main", "-mjtrain.main"):
    _first = sys.path[0]
    if os.path.isdir(_first) and os.path.samefile(_first, ".") and _first != os.path.dirname(__path__[0]):
        del sys.path[0]

from typing import TYPE_CHECKING

from jtrain import data, nn, schema
from jtrain.errors import BadInputError, InputError, TrainingError
from jtrain.lazy_names import lazy_names

if TYPE_CHECKING:
    from jtrain.api.ensemble import Ensemble
    from jtrain.api.own_loop import batches, create_state, save
    from jtrain.api.run import Run, load
    from jtrain.api.train import train
    from jtrain.config.loading import default_config, get_config
    from jtrain.contract.dataset_recipe import DatasetRecipe
    from jtrain.contract.recipe import Assets, Batch, Infer, Member, Outputs, Part, Recipe, Rounds, Row, Step
    from jtrain.contract.terms import Term, Terms
    from jtrain.data.source import Example, Source
    from jtrain.evaluation.prediction import Request, predict_in_order
    from jtrain.reporting.pictures import Gallery, Picture
    from jtrain.runtime.process import tuned_process
    from jtrain.schema.core import Config
    from jtrain.schema.keys import Section
    from jtrain.storage.run_folder import RunFolder
    from jtrain.storage.weights import Variables, Weights, move_rows
    from jtrain.training.state import TrainState
    from jtrain.training.steps import StepReport, eval_step, train_step

__all__ = [
    "Assets",
    "BadInputError",
    "Batch",
    "Config",
    "DatasetRecipe",
    "Ensemble",
    "Example",
    "Gallery",
    "Infer",
    "InputError",
    "Member",
    "Outputs",
    "Part",
    "Picture",
    "Recipe",
    "Request",
    "Rounds",
    "Row",
    "Run",
    "RunFolder",
    "Section",
    "Source",
    "Step",
    "StepReport",
    "Term",
    "Terms",
    "TrainState",
    "TrainingError",
    "Variables",
    "Weights",
    "batches",
    "create_state",
    "data",
    "default_config",
    "eval_step",
    "get_config",
    "load",
    "move_rows",
    "nn",
    "predict_in_order",
    "save",
    "schema",
    "train",
    "train_step",
    "tuned_process",
]

__getattr__, __dir__ = lazy_names(__name__)
