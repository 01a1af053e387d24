"""Checkpoints, through Orbax: the best few and the latest.

`checkpoints/STEP/` holds `weights` (all that prediction reads), `training` (the rest of the state) and `notes` (JSON:
validation metrics, the unlogged training sums, and a checksum of each of the other two).
"""

import dataclasses
import itertools
import json
import logging
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax import Array, lax
from jaxtyping import UInt32

from jtrain.core import hosts
from jtrain.core.ranking import Criterion, Metrics
from jtrain.core.recipe import Variables
from jtrain.core.state import TrainState
from jtrain.core.terms import Tally
from jtrain.core.weights import check_fit
from jtrain.errors import InputError
from jtrain.runs.folder import RunFolder, json_line, writing

logger = logging.getLogger(__name__)


class _DamagedError(Exception):
    pass


def saved_steps(folder: RunFolder) -> list[int]:
    """List the finished checkpoints. Orbax gives one its number for a name only when it is whole."""
    entries = folder.checkpoints.iterdir() if folder.checkpoints.exists() else ()
    # A bucket cannot rename a folder, so there Orbax marks a finished one with a file.
    return sorted(
        int(entry.name)
        for entry in entries
        if entry.name.isdecimal() and (folder.is_local or ocp.utils.is_checkpoint_finalized(entry))
    )


def saved_metrics(folder: RunFolder) -> dict[int, Metrics]:
    metrics = {}
    for step in saved_steps(folder):
        try:
            metrics[step] = _read_notes(folder, step)["metrics"]
        except _DamagedError:
            metrics[step] = {}
    return metrics


def read_weights(folder: RunFolder, templates: Variables, criterion: Criterion | None) -> tuple[Variables, int]:
    """Return the weights that are best by `criterion`, or else the latest, with their step. Nothing is written."""
    failed: set[int] = set()
    while True:
        # Listed afresh each time, since a running trainer may have replaced the one that was being read.
        ranked = criterion.rank(saved_metrics(folder)) if criterion else saved_steps(folder)[::-1]
        step = next((step for step in ranked if step not in failed), None)
        if step is None:
            raise InputError(f"{folder} has no {'readable ' * bool(failed)}checkpoint{' yet' * (not failed)}.")
        try:
            return _restore(folder, step, "weights", templates), step
        except _DamagedError as error:
            failed.add(step)
            if step in saved_steps(folder):
                logger.warning("%s Trying the next one.", error)


def read_latest_state(folder: RunFolder, templates: TrainState) -> tuple[TrainState, Tally]:
    """Restore the latest whole checkpoint. Damaged later ones are renamed, since their steps will be saved again."""
    damaged = []
    for step in reversed(saved_steps(folder)):
        try:
            variables = _restore(folder, step, "weights", templates.variables)
            rest = _restore(folder, step, "training", _without_variables(templates))
        except _DamagedError as error:
            logger.warning("%s", error)
            damaged.append(step)
            continue
        tally = Tally(_read_notes(folder, step)["unlogged"])
        hosts.on_first(lambda: _set_aside(folder, damaged))
        return rest.replace(params=variables.pop("params"), collections=variables), tally
    raise InputError(f"No checkpoint in {folder.checkpoints} can be read. Restore a copy, or name another --workdir.")


@dataclasses.dataclass
class _BestAndLatest(ocp.checkpoint_managers.PreservationPolicy):
    """Orbax's BestN would let a NaN evict the best, and keeps no earlier checkpoint of a run without validation."""

    criterion: Criterion
    keep: int
    metrics: dict[int, Metrics]

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        best = self.criterion.rank({step: self.metrics.get(step, {}) for step in steps})[: self.keep]
        return [step in best or step == max(steps) for step in steps]


class CheckpointWriter:
    """Saves in the background. An old checkpoint is deleted only once the new one is whole."""

    def __init__(self, folder: RunFolder, criterion: Criterion, keep: int) -> None:
        self._folder = folder
        self._policy = _BestAndLatest(criterion, keep, saved_metrics(folder))
        options = ocp.CheckpointManagerOptions(preservation_policy=self._policy, cleanup_tmp_directories=True)
        for name in ("absl", "asyncio"):
            logging.getLogger(name).addFilter(_is_not_an_echo)
        with self._writing():
            self._manager = ocp.CheckpointManager(folder.checkpoints, options=options)

    def best_step(self) -> int | None:
        return next(iter(self._policy.criterion.rank(self._policy.metrics)), None)

    def save(self, step: int, state: TrainState, metrics: Metrics, unlogged: Tally) -> None:
        arrays = {"weights": _named_leaves(state.variables), "training": _named_leaves(_without_variables(state))}
        notes = {
            "metrics": json.loads(json_line(dict(metrics))),
            "unlogged": dict(unlogged.sums),
            "checksums": {item: int(_checksum(leaves)) for item, leaves in arrays.items()},
        }
        self._policy.metrics[step] = metrics
        items = {item: ocp.args.StandardSave(leaves) for item, leaves in arrays.items()}
        with self._writing():
            self._manager.save(step, args=ocp.args.Composite(notes=ocp.args.JsonSave(notes), **items), force=True)

    def check(self) -> None:
        """Raise the error of a background save that has failed, without waiting for one that has not."""
        # Orbax's `check_for_errors` would take the error from its own thread, which then deletes old checkpoints.
        if not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def close(self) -> None:
        with self._writing():
            self._manager.close()

    def _writing(self) -> Any:
        # TensorStore reports a full disk as a ValueError, and Orbax wraps it in others.
        return writing(self._folder.checkpoints, (Exception,))


def _is_not_an_echo(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads and tasks logs a failed save at length, and then it is raised to us all the same."""
    frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
    return not any("orbax" in frame.filename for frame in frames)


def _without_variables(state: TrainState) -> TrainState:
    return state.replace(params={}, collections={})


def _named_leaves(tree: Any) -> dict[str, Any]:
    """Flat names keep the format free of the classes that hold the arrays."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


@jax.jit
def _checksum(leaves: Mapping[str, Array]) -> UInt32[Array, ""]:
    """Add up all bit patterns, which gives the same on any devices. TensorStore misses bytes that change in place."""
    total = jnp.uint32(0)
    for x in leaves.values():
        bits = x if x.dtype == bool else lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
        total += bits.sum(dtype=jnp.uint32)
    return total


def _read_notes(folder: RunFolder, step: int) -> dict[str, Any]:
    path = folder.checkpoints / str(step)
    try:
        notes = json.loads((path / "notes" / "metadata").read_bytes())
        return {key: notes[key] for key in ("metrics", "unlogged", "checksums")}
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        raise _DamagedError(f"The checkpoint {path} is damaged: its notes cannot be read.") from None
    except OSError as error:
        # This may pass. Taken for damage, it would cost the checkpoint its rank, and so its place.
        raise InputError(f"The checkpoint {path} cannot be read ({error.strerror}). Mend that and try again.") from None


def _restore(folder: RunFolder, step: int, item: str, templates: Any) -> Any:
    path = folder.checkpoints / str(step)
    expected, checksum = _named_leaves(templates), _read_notes(folder, step)["checksums"][item]
    try:
        with ocp.StandardCheckpointer() as reader:
            found = reader.handler.metadata(path / item).tree
            check_fit(found, expected, path, "The model's code has changed. Start a new run with init_from.")
            leaves = reader.restore(path / item, expected)
    except (InputError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Damage surfaces as whatever the parser that meets it raises.
        raise _DamagedError(f"The checkpoint {path} is damaged: its {item} cannot be read.") from error
    if int(_checksum(leaves)) != checksum:
        raise _DamagedError(f"The checkpoint {path} is damaged: its {item} fail their checksum.")
    return jax.tree.unflatten(jax.tree.structure(templates), [leaves[name] for name in expected])


def _set_aside(folder: RunFolder, steps: Sequence[int]) -> None:
    for step in steps:
        names = (folder.checkpoints / f"damaged-{step}{f'-{n}' * (n > 1)}" for n in itertools.count(1))
        target = next(name for name in names if not name.exists())
        with writing(target):
            (folder.checkpoints / str(step)).rename(target)
        logger.warning("Checkpoint %d is kept as %s.", step, target)
