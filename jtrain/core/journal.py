"""What a run tells its user as it goes. Only the first host writes; on the others these calls do nothing."""

import logging
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from jtrain.core import hosts
from jtrain.core.config import flatten, for_saving
from jtrain.core.evaluation import Evaluation
from jtrain.core.job import Job
from jtrain.runs.console import format_metrics
from jtrain.runs.folder import RunFolder
from jtrain.runs.logs import RunLogs
from jtrain.runs.report import write_report

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self, job: Job, folder: RunFolder, logs: RunLogs | None) -> None:
        self._job, self._folder, self._logs = job, folder, logs
        self._pictured = Evaluation({}, [], [], {})
        self.pictured_step: int | None = None

    @property
    def profile_folder(self) -> str | None:
        return str(self._logs.tensorboard) if self._logs else None

    def add_row(self, step: int, split: str, values: Mapping[str, float]) -> None:
        self._write(lambda logs: logs.add(step, split, values))

    def add_evaluation(self, step: int, evaluation: Evaluation) -> None:
        logger.info("step %d  validation  %s", step, format_metrics(evaluation.metrics))
        self.add_row(step, "valid", evaluation.metrics)
        self.show(step, evaluation)

    def show(self, step: int, evaluation: Evaluation) -> None:
        """Make these the report's pictures."""
        self.pictured_step, self._pictured = step, evaluation

    def sync(self) -> None:
        self._write(RunLogs.sync)

    def write_report(self, step: int, best_step: int | None) -> None:
        facts = self._job.facts() | {"Progress": f"step {step:,} of {self._job.steps:,}"}
        config = flatten(for_saving(self._job.config))
        pictures = self._pictured.galleries, self.pictured_step
        self._write(lambda logs: write_report(self._folder, facts, config, logs.rows, best_step, *pictures))

    def conclude(self, step: int, best_step: int) -> None:
        self._write(lambda logs: self._conclude(logs, step, best_step))

    def _write(self, action: Callable[[RunLogs], None]) -> None:
        hosts.on_first(lambda: action(self._logs) if self._logs else None)

    def _conclude(self, logs: RunLogs, step: int, best_step: int) -> None:
        criterion = self._job.criteria["checkpoint"]
        scores = {row["step"]: row for row in logs.rows if row["split"] == "valid"}
        if best_step in scores:
            metrics = {name: value for name, value in scores[best_step].items() if name not in ("step", "split")}
            logger.info("Best checkpoint: step %d  %s", best_step, format_metrics(metrics))
        earlier = [criterion.cost(row) for at, row in scores.items() if at < step]
        if earlier and criterion.cost(scores.get(step, {})) < min(earlier):
            logger.info("%s was still improving at the end. Raise --config.steps to go on.", criterion.metric)
        sample = self._job.recipe.sample_input(self._folder)
        arguments = [str(self._folder), *([sample] if isinstance(sample, str) else sample)]
        logger.info("Predict: %s predict %s", _command(), shlex.join(arguments))
        logger.info("Report:  %s", self._folder.report_file)


def _command() -> str:
    """Spell the command so that it runs from the user's shell, where the environment may not be activated."""
    python = Path(sys.executable)
    if shutil.which("jtrain") == str(python.with_name("jtrain")):
        return "jtrain"
    if Path.cwd() in python.parent.parents:
        python = python.relative_to(Path.cwd())
    return f"{shlex.quote(str(python))} -m jtrain.main"
