"""The one training loop."""

import collections
import contextlib
import logging
import math
import signal
import time
from collections.abc import Iterator

import jax
import numpy as np

from jtrain.core import contract, runtime, steps
from jtrain.core.checkpoints import CheckpointWriter
from jtrain.core.job import Job
from jtrain.core.journal import Journal
from jtrain.core.meter import Meter
from jtrain.core.ranking import SUSPECT
from jtrain.core.recipe import TUNED
from jtrain.core.signals import catch_stop_signals
from jtrain.core.starts import named_starts
from jtrain.core.state import TrainState
from jtrain.core.terms import Tally
from jtrain.data.batches import BatchReader, HostBatch, prefetch
from jtrain.data.plan import plan_single_pass
from jtrain.errors import Interrupted, TrainingError
from jtrain.runs.console import Progress

logger = logging.getLogger(__name__)

_PROFILED_STEPS = 5


class Loop:
    """Takes a state to the end of its job. All that it decides depends on the step alone, so hosts stay in step."""

    def __init__(
        self, job: Job, state: TrainState, unlogged: Tally, journal: Journal, writer: CheckpointWriter
    ) -> None:
        self._job, self._config, self._journal, self._writer = job, job.config, journal, writer
        self._state = state
        self.step = int(state.step)
        self._meter = Meter(unlogged)
        self._in_flight: collections.deque[tuple[int, steps.StepReport]] = collections.deque()
        self._progress = Progress(self.step, job.steps)
        self._train_step = job.devices.training_program(steps.train_step, state)
        self._after_eval, self._refresh, self._reset_optimizer = (
            job.devices.jit(function, job.devices.shardings(state), donate=True)
            for function in (steps.after_eval, steps.refresh_step, steps.reset_optimizer)
        )

    def run(self, is_new: bool) -> None:
        with contextlib.closing(self._progress), catch_stop_signals() as stop:
            if is_new and (named_starts(self._config) or not self._job.steps):
                # The start competes with later checkpoints, so that fine-tuning cannot end worse than it began.
                self._save(self._evaluate())
            if self._has_stopped_early():
                return
            remaining = range(self.step, self._job.steps)
            with prefetch(self._job.reader(), remaining, self._config.data.workers) as batches:
                for _ in self._profiled(remaining):
                    self._update(batches)
                    interrupted = stop.is_due(self.step) and self.step < self._job.steps
                    if self._pause_if_due(interrupted):
                        return
                    if interrupted:
                        self._writer.wait()
                        message = f"Stopped and saved at step {self.step}. Run the same command again to resume."
                        raise Interrupted(message, stop.signal_number or signal.SIGTERM)

    def _update(self, batches: Iterator[HostBatch]) -> None:
        if self._job.rounds and self.step % self._job.rounds.steps == 0:
            self._begin_round()
        began = time.perf_counter()
        batch = next(batches)
        # Time spent here is lost only if the device has run dry meanwhile.
        if not self._in_flight or self._in_flight[-1][1].gradient_norm.is_ready():  # type: ignore[attr-defined]
            self._meter.add_wait(time.perf_counter() - began)
        if not self._train_step.is_compiled_for(batch):
            self._collect(leave=0)
            self._train_step.compile(self._state, batch)
            self._meter.restart_clock()
        self._state, report = self._train_step(self._state, batch)
        self.step += 1
        self._in_flight.append((self.step, report))
        # Reading the step before, not this one, leaves the device with work queued.
        self._collect(leave=1)

    def _collect(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            step, report = self._in_flight.popleft()
            report = jax.device_get(report)
            self._meter.add(report, examples=len(self._job.plan[step - 1]))
            self._progress.advance(step, self._meter.row(), self._meter.seconds_per_step)
            if report.skipped_in_a_row >= self._config.max_skipped:
                raise TrainingError(
                    f"The loss or its gradient was not finite for {report.skipped_in_a_row} steps in a row, up to "
                    f"step {step}. None of them changed the weights, and the checkpoints are whole. Check the data, "
                    "or start a new run with a lower optimizer.learning_rate (init_from takes this run's best)."
                )
            if report.skipped_in_a_row:
                logger.warning(
                    "Skipped step %d: its loss or gradient was not finite (%d so far).", step, report.skipped
                )

    def _pause_if_due(self, interrupted: bool) -> bool:
        """Log, evaluate and save as the step requires. Return whether training has stopped early."""
        config, is_last = self._config, self.step == self._job.steps
        log, evaluate, save = map(self._is_due, (config.log_every, config.eval_every, config.checkpoint.every))
        if not (log or evaluate or save or is_last or interrupted):
            return False
        self._collect(leave=0)
        self._writer.check()
        if log or is_last:
            self._log()
        metrics = self._evaluate() if evaluate or is_last else {}
        stopped = bool(metrics) and self._has_stopped_early()
        # Weights that give NaN may be about to end the run, and must not replace the last good checkpoint.
        healthy = not self._state.skipped_in_a_row or math.isfinite(metrics.get("loss", math.nan))
        if is_last or interrupted or stopped or (healthy and (save or metrics)):
            self._save(metrics)
        for section in self._job.criteria if metrics else ():
            contract.check_metric(self._job.recipe, section, metrics)
        if metrics and not (is_last or interrupted or stopped):
            self._journal.write_report(self.step, self._writer.best_step())
        self._meter.restart_clock()
        return stopped

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def _log(self) -> None:
        row = self._meter.row() | {"epoch": self.step / self._job.plan.steps_per_epoch}
        self._progress.log(self.step, row, self._meter.seconds_per_step)
        self._journal.add_row(self.step, "train", row)
        self._meter.begin_row()

    def _evaluate(self) -> dict[str, float]:
        job = self._job
        if not job.validation:
            return {}
        runtime.release_freed_memory()
        limit = self._config.eval_examples
        evaluation = job.evaluator.evaluate(self._state.variables, job.validation, limit, draw=True, tune=True)
        if evaluation.tuned:
            tuned = {TUNED: job.devices.place(evaluation.tuned)}
            self._state = self._state.replace(collections=self._state.collections | tuned)
        runtime.release_freed_memory()
        self._journal.add_evaluation(self.step, evaluation)
        costs = {name: np.float32(criterion.cost(evaluation.metrics)) for name, criterion in job.criteria.items()}
        # A last evaluation between two regular ones must leave no trace, since the run may yet be made longer.
        if self._is_due(self._config.eval_every) and costs.keys() - {"checkpoint"}:
            scale = float(self._state.rate_scale)
            self._state = self._after_eval(self._state, costs)
            if (lowered := float(self._state.rate_scale)) < scale:
                logger.info(
                    "%s has levelled off: the rate is now %.3g of its schedule.", self._config.plateau.metric, lowered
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
        self._journal.sync()
        self._writer.save(self.step, self._state, metrics | ({SUSPECT: streak} if streak else {}), self._meter.unlogged)

    def _begin_round(self) -> None:
        job = self._job
        self._collect(leave=0)
        plan = plan_single_pass(job.training.buckets(), self._config.batch_size)
        reader = BatchReader(job.training, plan, job.devices.share(self._config.batch_size))
        with prefetch(reader, range(len(plan))) as batches:
            for batch in batches:
                self._state = jax.block_until_ready(self._refresh(self._state, job.devices.put(batch)))
        if job.rounds and job.rounds.reset_optimizer:
            self._state = self._reset_optimizer(self._state)
        self._meter.restart_clock()

    def _profiled(self, remaining: range) -> Iterator[int]:
        """Count the steps off, tracing a few if asked to. The first ones mostly compile, so a trace skips them."""
        folder = self._journal.profile_folder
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
