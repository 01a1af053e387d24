"""Whether a run folder can go on under a config."""

import logging
from pathlib import Path

from ml_collections import ConfigDict

from jtrain.core import checkpoints
from jtrain.core.config import flatten, get_config, path_keys
from jtrain.core.defaults import RESUME_KEYS, is_under
from jtrain.core.job import Job
from jtrain.core.starts import named_starts
from jtrain.errors import InputError
from jtrain.runs.folder import RunFolder, RunRecord

logger = logging.getLogger(__name__)


def find_resumable(folder: RunFolder, config: ConfigDict) -> RunRecord | None:
    """Return the record of the run in `folder`, or None if it has saved nothing. Refuse a config that does not fit."""
    if folder.weights_file.exists():
        raise InputError(
            f"{folder} holds exported or imported weights, not a run to resume. "
            f"To train from them, pass --config.init_from={folder} with another --workdir."
        )
    has_checkpoints = bool(checkpoints.saved_steps(folder))
    # Read even without checkpoints, since it refuses a config.json that belongs to another program.
    record = folder.read_record() if has_checkpoints or folder.config_file.exists() else None
    if record is None and any((folder.path / name).exists() for name in ("metrics.jsonl", "report.html")):
        raise InputError(f"{folder} holds logs that are not a jtrain run's. Name another --workdir.")
    if record is None or not has_checkpoints:
        return None
    # Data may move, so it is compared by its content once it has been read.
    free = RESUME_KEYS + path_keys(config.recipe)
    if differing := [line for key, line in _differences(record, config) if not is_under(key, free)]:
        raise InputError(f"The run in {folder} was started with another config:\n{''.join(differing)}{_remedy(folder)}")
    return record


def check_continuation(folder: RunFolder, record: RunRecord, job: Job) -> None:
    """Refuse data that has changed, and say what a new length does."""
    now = job.fingerprints()
    changed = [
        f"  {name}: was {record.data.get(name, 'absent')}, now {now.get(name, 'absent')}\n"
        for name in record.data | now
        if record.data.get(name) != now.get(name)
    ]
    if changed:
        moved = dict(_differences(record, job.config))
        paths, keys = flatten(job.config), path_keys(job.config.recipe)
        files = [moved.get(key, f"  {key}: {paths[key]}\n") for key in keys if key in moved or paths[key]]
        raise InputError(f"The data of the run in {folder} has changed:\n{''.join(changed + files)}{_remedy(folder)}")
    before = job.length_of(get_config(record.config))
    if before != job.steps:
        reshaped = " The learning-rate schedule is reshaped to fit." * job.optimizer.depends_on_length
        logger.info("The run's length changes from %d to %d steps.%s", before, job.steps, reshaped)


def _differences(record: RunRecord, config: ConfigDict) -> list[tuple[str, str]]:
    was, now = flatten(get_config(record.config)), flatten(config)
    # A resume never reads `init_from`, which may have moved with the run. Another name suggests another intent.
    for key, source in named_starts(config).items():
        if was.get(key) and Path(was[key]).name == Path(source).name:
            was[key] = source
    keys = ["recipe"] if was["recipe"] != now["recipe"] else now
    return [(key, f"  {key}: was {was[key]!r}, now {now[key]!r}\n") for key in keys if was[key] != now[key]]


def _remedy(folder: RunFolder) -> str:
    return f"Change it back to resume, or name a new --workdir (--config.init_from={folder} starts from these weights)."
