"""`train`: a run from start to end. It sets up what the loop needs, and finishes the report."""

import contextlib
import io
import json
import logging
import zlib
from collections.abc import Callable, Iterable

from jtrain.api.run import Run
from jtrain.config.loading import ConfigLike, require_exports_data, resolve_config
from jtrain.config.resolved import ResolvedConfig
from jtrain.config.trust import trusting
from jtrain.contract import checks
from jtrain.errors import InputError, Interrupted, TrainingError
from jtrain.evaluation.loading import TrainedModel
from jtrain.evaluation.scored_sets import Scored
from jtrain.reporting.logs import Row, RunLogs, copy_messages, open_logs, read_rows
from jtrain.reporting.trackers import installed_trackers, open_tracker
from jtrain.runtime import hosts, lost_hosts, memory, plugins, process, signals
from jtrain.schema.keys import flatten
from jtrain.storage.checkpoints import reader as checkpoints
from jtrain.storage.checkpoints.writer import open_writer
from jtrain.storage.outputs import SparingFolder
from jtrain.storage.run_folder import PREDICTIONS, PathLike, RunFolder, RunRecord
from jtrain.training import resume, starting
from jtrain.training.callbacks import Callback, Callbacks
from jtrain.training.job import Job
from jtrain.training.loop import Loop
from jtrain.training.metric_writer import MetricWriter
from jtrain.training.summary import announce

logger = logging.getLogger(__name__)


def train(
    config: ConfigLike, workdir: PathLike, callbacks: Iterable[Callback] = (), *, trust_code: bool = False
) -> Run:
    """Train a model, or resume the run that is already in `workdir`, and return its best checkpoint.

    The weights come from the folder's latest checkpoint, or else from `branch_from`, `init_from` or the seed. While it
    runs, it prints to stderr and tunes the process, as docs/python.md describes.

    Args:
        config: Anything that `get_config` takes.
        workdir: The run folder, for the checkpoints, logs and report.
        callbacks: Functions that are called with each new row of metrics.jsonl, on the first host. If one returns
            True, the run is scored and saved, and ends there. If one raises, so does `train`, after doing the same.
        trust_code: Let the runs that are resumed or started from import any code, even what came with them.

    Raises:
        InputError: The config or the data has a mistake.
        TrainingError: The run has diverged, cannot write, or is out of memory.
        KeyboardInterrupt: A signal has stopped the run, after it saved.

    Example:
        >>> run = jtrain.train(jtrain.get_config("xor", {"steps": 20}), "runs/short")
        >>> run.step
        20
    """
    with process.tuned_process(), trusting(trust_code):
        own_callbacks = Callbacks(callbacks)
        resolved = resolve_for_training(config)
        with checks.reporting_user_errors(resolved.recipe_class), contextlib.ExitStack() as stack:
            try:
                with lost_hosts.watching():
                    run = _train(resolved, RunFolder(workdir), own_callbacks, stack)
            except (Interrupted, TrainingError) as error:
                logger.info("%s", error, extra={"shown_elsewhere": True})
                raise
    if own_callbacks.error:
        raise own_callbacks.error
    return run


def resolve_for_training(config: ConfigLike | ResolvedConfig) -> ResolvedConfig:
    """Check a config that is to be trained, and join the hosts that it names."""
    resolved = resolve_config(config)
    require_exports_data(config, resolved)
    with signals.die_on_stop_signals():
        hosts.connect(resolved.settings.hosts)
        plugins.check_training_device()
    return resolved


def _train(config: ResolvedConfig, folder: RunFolder, callbacks: Callbacks, stack: contextlib.ExitStack) -> Run:
    with signals.catch_stop_signals() as stop:
        # The first collective on CPUs gives up after 30 seconds, so it must come before any wait for a lease.
        stop.check()
        with stop.interruptible():
            tracker_names = installed_trackers(config.settings.log_to)
            if hosts.is_first():
                stack.enter_context(folder.locked())
        # train.log cannot be opened until the step to resume from is known, so the first messages are kept for it.
        with copy_messages(first_messages := io.StringIO()):
            saved = resume.find_resumable(folder, config)
            with stop.interruptible(), memory.explaining("reading the data"):
                run = starting.NewRun(Job(config, saved)) if saved else starting.prepare(config)
                job = run.job
                record = job.record()
                if hosts.is_first():
                    folder.check_ownership(record, ("metrics.jsonl", folder.report_file.name, PREDICTIONS))
                    _check_log_is_ours(folder)
            _check_hosts_agree(job, record)
            announce(job)
            with memory.explaining("making the model"):
                start = starting.restore(job, folder) if saved else starting.begin(run)
            step = int(start.state.step)
            if run.parent and step >= job.steps:
                raise InputError(
                    f"The branch begins at step {step}, and the config ends at step {job.steps}. Its steps and epochs "
                    "count from the beginning of the run that it comes from, so raise them."
                )
        stop.check()

        logs: list[RunLogs] = []
        trackers: list[Callable[[Row], None]] = []
        keys = flatten(record.config)
        opening = open_logs(folder, step if saved else None, first_messages.getvalue(), start.awaits_evaluation)

        def start_logging() -> None:
            logs.append(stack.enter_context(opening))
            logs[0].add_config(step, keys)
            for name in tracker_names:
                trackers.append(stack.enter_context(open_tracker(name, folder, keys, logs[0].rows, bool(saved))))

        hosts.on_first(lambda: folder.write_record(record))
        _check_folder_is_shared(folder)
        hosts.on_first(start_logging)
        metric_writer = MetricWriter(job, folder, logs[0] if logs else None, trackers, callbacks)
        settings = job.settings
        with open_writer(folder, job.criteria["checkpoint"], settings.checkpoint.keep) as writer:
            loop = Loop(job, start, metric_writer, writer, stop)
            del start  # The loop donates its state.
            loop.run()

    variables, best_step = checkpoints.read_weights(folder, job.templates.variables, job.criteria["checkpoint"])
    if metric_writer.gallery_step != best_step:
        best = job.evaluator.evaluate(
            variables, job.data.validation, job.data.overlaps, settings.eval_examples, draw=True
        )
        metric_writer.set_galleries(best_step, best)
    metric_writer.write_report(loop.step, best_step)
    metric_writer.conclude(loop.step, best_step)
    lost = sum(len(source.lost_rows) for source in job.data.sources.values())
    if lost:
        logger.warning("In all, %d rows were skipped because they could no longer be read.", lost)
    job.recipe.folder = SparingFolder(folder.name)
    validation = Scored(job.recipe, job.data.validation, job.data.overlaps) if job.data.validation else None
    return Run(TrainedModel(job.config, record, job.evaluator, variables, best_step), validation)


def _check_log_is_ours(folder: RunFolder) -> None:
    """`save` writes no metrics.jsonl, so one that is beside its checkpoints may be that of the user's loop."""
    file = folder.path / "metrics.jsonl"
    if file.exists() and not (folder.path / "train.log").exists() and not read_rows(folder) and file.read_bytes():
        raise InputError(f"{folder} holds metrics.jsonl, which jtrain did not write and would replace. Move it.")


def _check_hosts_agree(job: Job, record: RunRecord) -> None:
    settings = job.settings
    facts = {
        "data": [record.data, record.assets],
        "seed": settings.seed,
        "length": job.steps,
        "batch size": settings.batch_size,
        "mesh.model": job.devices.mesh.devices.shape,
        "steps_per_call": settings.steps_per_call,
        "--profile": settings.profile,
    }
    of_hosts = hosts.gather({name: zlib.crc32(json.dumps(fact).encode()) for name, fact in facts.items()})
    differing = [name for name in facts if len({digests[name] for digests in of_hosts}) > 1]
    if differing:
        raise InputError(f"The hosts differ in their {' and '.join(differing)}. Give all the same.")


def _check_folder_is_shared(folder: RunFolder) -> None:
    """Each host writes its own part of a checkpoint, so in folders of their own they would save nothing usable."""
    with hosts.together():
        folder.refresh()
        # Listing the folder makes an NFS client forget that the file was missing a moment ago.
        if not (folder.path.exists() and folder.config_file in folder.path.iterdir()):
            raise InputError(f"Host 0's files are not in {folder}. Name a --workdir that all hosts share.")
