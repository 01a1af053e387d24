"""`load`, which opens a trained model from a run folder or an export."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from jtrain.config.loading import resolve_config
from jtrain.config.trust import trusting
from jtrain.contract import checks
from jtrain.errors import InputError
from jtrain.evaluation.evaluator import Evaluator
from jtrain.evaluation.run import Run, check_changes
from jtrain.logging_guard import keep_root_logger
from jtrain.runtime import hosts, memory
from jtrain.runtime.devices import Devices
from jtrain.storage import checkpoints, weights
from jtrain.storage.outputs import SparingFolder
from jtrain.storage.run_folder import PathLike, RunFolder


@keep_root_logger()
@memory.explaining("making the model")
def load(
    folder: PathLike,
    *,
    checkpoint: Literal["best", "latest"] = "best",
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Run:
    """Open a trained model. Neither this nor predicting changes any process-wide setting.

    Args:
        folder: A run folder, an export, what `jtrain import` wrote, or a pretrained model's name: "latin_print".
        checkpoint: Which of a run's checkpoints to use.
        overrides: Changes to the config, by dotted key. The tables in docs/keys/ say which keys may change.
        trust_code: Let the stored config import any code, even what came with the folder.

    Example:
        run = jtrain.load("runs/ocr", overrides={"decode.beam": 5})
        rows = run.predict(["first.png", "second.png"])
    """
    if checkpoint not in ("best", "latest"):
        raise InputError(f"checkpoint is {checkpoint!r}, but must be best or latest.")
    record = (source := RunFolder.for_reading(folder)).read_record()
    # A user's recipe may have moved since the run was trained, as from a notebook to a module.
    moved = {"recipe": overrides["recipe"]} if overrides and "recipe" in overrides else {}
    with trusting(trust_code):
        resolve_config(record.config, overrides)  # This refuses code inside a pack that only the overrides name.
        saved = resolve_config(record.config, moved)
    config = resolve_config(saved, overrides)
    check_changes(saved, config, record)
    hosts.connect(config.settings.hosts)
    recipe = config.create_recipe(record.assets, versions=record.versions)
    recipe.folder = SparingFolder(source.name)
    devices, shapes, step = Devices(config.settings), checks.variable_shapes(recipe), None
    if source.weights_file.exists():
        tensors, expected = weights.read_safetensors(source.weights_file), weights.by_path(shapes)
        weights.check_fit(tensors, expected, source.weights_file, "Export or import it again.")
        # A pretrained model is stored in 16 bits, to keep the package small.
        tensors = {path: x.astype(expected[path].dtype) if x.dtype == np.float16 else x for path, x in tensors.items()}
        variables = devices.place(weights.as_variables(tensors))
    else:
        criterion = config.criterion("checkpoint", recipe) if checkpoint == "best" else None
        variables, step = checkpoints.read_weights(source, devices.templates(shapes), criterion)
    return Run(config, record, Evaluator(recipe, devices, config.settings.batch_size), variables, step)
