"""A training run from start to end: what happens around the loop."""

import contextlib
import io
import json
import logging

from jtrain.core import checkpoints, contract, hosts, resume, runtime
from jtrain.core.config import ConfigLike, for_saving, get_config
from jtrain.core.job import Job
from jtrain.core.journal import Journal
from jtrain.core.loop import Loop
from jtrain.core.recipe import find_recipe
from jtrain.core.run import Run
from jtrain.core.terms import Tally
from jtrain.errors import InputError, Interrupted, TrainingError
from jtrain.runs.folder import PathLike, RunFolder, RunRecord
from jtrain.runs.logs import RunLogs, copy_messages, open_logs

logger = logging.getLogger(__name__)


def train(config: ConfigLike, workdir: PathLike) -> Run:
    """Train in `workdir`, resuming the run there if there is one, and return its best checkpoint.

    `config` is a config, a shipped config's name or a file's path. The weights come from (1) the folder's latest
    checkpoint, else (2) `init_from`, else (3) the seed.
    """
    config = get_config(config)
    runtime.start(config)
    folder = RunFolder(workdir)
    with contract.in_own_terms(find_recipe(config.recipe)), contextlib.ExitStack() as stack:
        hosts.on_first(lambda: stack.enter_context(folder.locked()))
        # The logs cannot be opened until the step to resume from is known.
        with copy_messages(first_messages := io.StringIO()):
            saved = resume.find_resumable(folder, config)
            job = Job(config, saved.assets if saved else None)
            record = RunRecord(for_saving(config), job.recipe.assets, job.fingerprints())
            if not hosts.agree(json.dumps([record.data, record.assets, job.steps, config.seed, config.batch_size])):
                raise InputError("The hosts differ in their data, seed, length or batch size. Give all the same.")
            for name, fact in job.facts().items():
                logger.info("%-8s %s", f"{name}:", fact)
            if saved:
                resume.check_continuation(folder, saved, job)
                state, unlogged = checkpoints.read_latest_state(folder, job.templates)
                action = "Resuming from" if state.step < job.steps else "Nothing is left to train: the run is at"
                logger.info("%s step %d.", action, state.step)
            else:
                state, unlogged = job.first_state(), Tally()

        logs: list[RunLogs] = []
        opening = open_logs(folder, int(state.step) if saved else None, first_messages.getvalue())
        hosts.on_first(lambda: folder.write_record(record))
        hosts.on_first(lambda: logs.append(stack.enter_context(opening)))
        journal = Journal(job, folder, logs[0] if logs else None)
        writer = checkpoints.CheckpointWriter(folder, job.criteria["checkpoint"], config.checkpoint.keep)
        loop = Loop(job, state, unlogged, journal, writer)
        del state  # The loop donates it.
        try:
            with contextlib.closing(writer):
                loop.run(is_new=not saved)
        except (Interrupted, TrainingError) as error:
            logger.info("%s", error, extra={"shown_elsewhere": True})
            raise
        return _finish(job, folder, journal, loop.step)


def _finish(job: Job, folder: RunFolder, journal: Journal, step: int) -> Run:
    variables, best_step = checkpoints.read_weights(folder, job.templates.variables, job.criteria["checkpoint"])
    if journal.pictured_step != best_step:
        journal.show(best_step, job.evaluator.evaluate(variables, job.validation, job.config.eval_examples, draw=True))
    journal.write_report(step, best_step)
    journal.conclude(step, best_step)
    job.recipe.folder = folder
    return Run(job.recipe, variables, best_step, job.evaluator, {})
