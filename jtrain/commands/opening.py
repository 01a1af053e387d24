"""Opening the run or the ensemble that a command's arguments name."""

import argparse
import logging
from typing import Any

from jtrain.api.ensemble import Ensemble
from jtrain.api.run import Run, load
from jtrain.errors import InputError
from jtrain.evaluation.loading import best_steps
from jtrain.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def open_run(name: str, options: argparse.Namespace, overrides: dict[str, Any]) -> Run:
    run = load(name, checkpoint=options.checkpoint, average=options.average, overrides=overrides)
    if run.step is not None and options.checkpoint in ("best", "latest") and "@" not in name:
        logger.info("Using the %s checkpoint, step %d.", options.checkpoint, run.step)
    return run


def open_members(options: argparse.Namespace, overrides: dict[str, Any]) -> Run | Ensemble:
    """Return the one run, or the ensemble that `--with` and `--ensemble` ask for."""
    names = [options.run, *options.others]
    if options.ensemble is None:
        members = [open_run(name, options, overrides) for name in names]
    elif options.ensemble < 1 or options.average or options.checkpoint != "best":
        raise InputError("--ensemble takes 1 or more of the best checkpoints, without --checkpoint or --average.")
    else:
        members = [run for name in names for run in _best_checkpoints(name, options.ensemble, overrides)]
    return Ensemble(members) if len(members) > 1 else members[0]


def _best_checkpoints(name: str, count: int, overrides: dict[str, Any]) -> list[Run]:
    best = load(name, overrides=overrides)
    folder = RunFolder.for_reading(name)
    if best.step is None or folder.step is not None:
        raise InputError(f"--ensemble chooses among a run's checkpoints, but {name} is one set of weights.")
    criterion = best._trained_model().config.criterion("checkpoint", best.recipe)
    steps = best_steps(folder, criterion, count, "--ensemble")
    logger.info("Using the checkpoints of steps %s of %s.", ", ".join(map(str, steps)), name)
    return [best if step == best.step else load(name, checkpoint=step, overrides=overrides) for step in steps]
