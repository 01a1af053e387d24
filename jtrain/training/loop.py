"""The training loop, which every recipe shares. It calls `train_step`, and logs, evaluates and saves when due."""

import collections
import contextlib
import functools
import logging
import math
import signal
import time
from collections.abc import Iterator

import jax
import numpy as np

from jtrain.contract import checks
from jtrain.contract.recipe import TUNED
from jtrain.contract.terms import MetricAccumulator
from jtrain.data.pipeline.batches import BatchReader
from jtrain.data.pipeline.plan import plan_single_pass
from jtrain.data.pipeline.prefetch import prefetch
from jtrain.data.pipeline.workers import count_workers
from jtrain.errors import Interrupted, TrainingError
from jtrain.reporting.console import Progress
from jtrain.runtime import process
from jtrain.runtime.signals import StopRequest
from jtrain.runtime.training_program import DeviceBatch
from jtrain.storage.checkpoint_writer import CheckpointWriter
from jtrain.storage.checkpoints import Checkpoint
from jtrain.storage.ranking import SUSPECT
from jtrain.training import steps
from jtrain.training.job import Job
from jtrain.training.metric_writer import MetricWriter
from jtrain.training.state import TrainState
from jtrain.training.step_meter import StepMeter

logger = logging.getLogger(__name__)

_PROFILED_STEPS = 5


class Loop:
    """Trains a state to the job's last step. Decisions depend on the step and not on the clock, so all hosts agree."""

    def __init__(
        self, job: Job, state: TrainState, unlogged: MetricAccumulator, log: MetricWriter, checkpoints: CheckpointWriter
    ) -> None:
        self._job, self._config, self._log, self._checkpoints = job, job.config.settings, log, checkpoints
        self._state = state
        self.step = int(state.step)
        self._meter = StepMeter(unlogged, count_workers(self._config.data.workers))
        self._in_flight: collections.deque[tuple[int, steps.StepReport]] = collections.deque()
        self._progress = Progress(self.step, job.steps)
        self._train_step = job.devices.training_program(steps.train_step, state)
        self._after_eval, self._refresh, self._reset_optimizer = (
            job.devices.jit(function, job.devices.shardings(state), donate=True)
            for function in (
                functools.partial(steps.after_eval, config=self._config),
                steps.refresh_step,
                steps.reset_optimizer,
            )
        )

    def run(self, is_new: bool, stop: StopRequest) -> None:
        """Train until the last step, early stopping or a stop signal. `is_new` is false for a resumed run."""
        with contextlib.closing(self._progress):
            if is_new and (self._job.config.warm_starts or not self._job.steps):
                # The start is ranked with later checkpoints, so that fine-tuning cannot end worse than it began.
                self._save(self._evaluate())
            if self._has_stopped_early():
                return
            remaining = range(self.step, self._job.steps)
            with prefetch(self._job.reader(), remaining, self._config.data.workers, self._train_step.put) as batches:
                for _ in self._profiled(remaining):
                    self._update(batches)
                    interrupted = stop.is_due() and self.step < self._job.steps
                    if self._log_evaluate_save(interrupted):
                        return
                    if interrupted:
                        self._checkpoints.wait()
                        message = f"Stopped and saved at step {self.step}. Run the same command again to resume."
                        raise Interrupted(message, stop.signal_number or signal.SIGTERM)

    def _update(self, batches: Iterator[DeviceBatch]) -> None:
        if self._job.rounds and self.step % self._job.rounds.steps == 0:
            self._begin_round()
        began = time.perf_counter()
        batch = next(batches)
        # Time spent here is lost only if the device has meanwhile finished its work.
        if not self._in_flight or self._in_flight[-1][1].gradient_norm.is_ready():  # type: ignore[attr-defined]
            self._meter.add_wait(time.perf_counter() - began)
        if not self._train_step.is_compiled_for(batch):
            self._collect(leave=0)
            self._train_step.compile(self._state, batch)
            self._meter.restart_clock()
        self._state, report = self._train_step(self._state, batch)
        self.step += 1
        self._in_flight.append((self.step, report))
        # The host reads the previous step's report, so that the device always has work queued.
        self._collect(leave=1)

    def _collect(self, leave: int) -> None:
        """Wait for the reports of all steps in flight but the last `leave`."""
        while len(self._in_flight) > leave:
            step, report = self._in_flight.popleft()
            report = jax.device_get(report)
            self._meter.add(report, examples=len(self._job.plan[step - 1]))
            self._progress.advance(step, self._meter.row(), self._meter.seconds_per_step)
            if report.skipped_in_a_row >= self._config.max_skipped:
                raise TrainingError(
                    f"The loss or its gradient was not finite for {report.skipped_in_a_row} steps in a row, up to "
                    f"step {step}. None of them changed the weights, and the checkpoints are intact. Check the data, "
                    "or start a new run with a lower optimizer.learning_rate (init_from takes this run's best)."
                )
            if report.skipped_in_a_row:
                logger.warning(
                    "Skipped step %d: its loss or gradient was not finite (%d so far).", step, report.skipped
                )

    def _log_evaluate_save(self, interrupted: bool) -> bool:
        """Log, evaluate and save as the step requires. Return whether training has stopped early."""
        config, is_last = self._config, self.step == self._job.steps
        log, evaluate, save = map(self._is_due, (config.log_every, config.eval_every, config.checkpoint.every))
        if not (log or evaluate or save or is_last or interrupted):
            return False
        self._collect(leave=0)
        self._checkpoints.check()
        if log or is_last:
            self._log_row()
        metrics = self._evaluate() if evaluate or is_last else {}
        stopped = bool(metrics) and self._has_stopped_early()
        # Weights that give NaN may be about to end the run, and must not replace the last good checkpoint.
        healthy = not self._state.skipped_in_a_row or math.isfinite(metrics.get("loss", math.nan))
        if is_last or interrupted or stopped or (healthy and (save or metrics)):
            self._save(metrics)
        for section, metric in config.watched_metrics.items() if metrics else ():
            checks.check_metric(self._job.recipe, section, metric, metrics)
        if metrics and not (is_last or interrupted or stopped):
            self._log.write_report(self.step, self._checkpoints.best_step())
        self._meter.restart_clock()
        return stopped

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def _log_row(self) -> None:
        row = self._meter.row() | {"epoch": self.step / self._job.plan.steps_per_epoch}
        self._progress.log(self.step, row, self._meter.seconds_per_step)
        self._log.add_row(self.step, "train", row)
        self._meter.begin_row()

    def _evaluate(self) -> dict[str, float]:
        job = self._job
        if not job.validation:
            return {}
        process.release_freed_memory()
        limit = self._config.eval_examples
        evaluation = job.evaluator.evaluate(self._state.variables, job.validation, limit, tune=True, draw=True)
        if evaluation.tuned:
            tuned = {TUNED: job.devices.place(evaluation.tuned)}
            self._state = self._state.replace(collections=self._state.collections | tuned)
        process.release_freed_memory()
        self._log.add_evaluation(self.step, evaluation)
        costs = {name: np.float32(criterion.cost(evaluation.metrics)) for name, criterion in job.criteria.items()}
        # A final evaluation off the regular schedule must not change the state, since the run may be extended.
        if self._is_due(self._config.eval_every) and costs.keys() - {"checkpoint"}:
            scale = float(self._state.rate_scale)
            self._state = self._after_eval(self._state, costs)
            if (lowered := float(self._state.rate_scale)) < scale:
                logger.info(
                    "%s has levelled off: the learning rate is now %.3g of its schedule.",
                    self._config.plateau.metric,
                    lowered,
                )
        return evaluation.metrics

    def _has_stopped_early(self) -> bool:
        settings, bad_evaluations = self._config.early_stopping, int(self._state.early_stopping.bad_evaluations)
        stopped = settings.metric is not None and bad_evaluations >= settings.patience
        if stopped:
            logger.info(
                "Stopped early at step %d: %s has not improved in %d evaluations.",
                *(self.step, settings.metric, bad_evaluations),
            )
        return stopped

    def _save(self, metrics: dict[str, float]) -> None:
        streak = int(self._state.skipped_in_a_row)
        self._log.sync()
        checkpoint = Checkpoint(self._state.variables, self._state.with_variables({}), self._meter.unlogged.sums)
        self._checkpoints.save(self.step, checkpoint, metrics | ({SUSPECT: streak} if streak else {}))

    def _begin_round(self) -> None:
        job = self._job
        self._collect(leave=0)
        plan = plan_single_pass(job.training.buckets(), self._config.batch_size)
        reader = BatchReader(job.training, plan, job.devices.share(self._config.batch_size))
        with prefetch(reader, range(len(plan)), self._config.data.workers, job.devices.put) as batches:
            for batch in batches:
                self._state = jax.block_until_ready(self._refresh(self._state, batch))
        if job.rounds and job.rounds.reset_optimizer:
            self._state = self._reset_optimizer(self._state)
        self._meter.restart_clock()

    def _profiled(self, remaining: range) -> Iterator[int]:
        """Yield the steps, and trace a few if `profile` is set. Early steps mostly compile, so they are not traced."""
        folder = self._log.profile_folder
        if not (self._config.profile and folder and remaining):
            yield from remaining
            return
        first = max(0, min(20, len(remaining) - _PROFILED_STEPS))
        yield from remaining[:first]
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # A compilation inside the window would add millions of Python events.
        with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            for step in remaining[first : first + _PROFILED_STEPS]:
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    yield step
            jax.block_until_ready(self._state)
        logger.info("Wrote a profile under tensorboard/plugins/profile.")
        yield from remaining[first + _PROFILED_STEPS :]
