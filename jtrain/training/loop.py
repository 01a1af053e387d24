"""The training loop, which every recipe shares. It makes the updates, and logs, evaluates and saves when due."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jtrain.contract import checks
from jtrain.contract.recipe import TUNED
from jtrain.data.pipeline.batches import BatchReader
from jtrain.data.pipeline.blocks import Block, BlockReader
from jtrain.data.pipeline.plan import plan_single_pass
from jtrain.data.pipeline.workers import count_workers
from jtrain.errors import Interrupted
from jtrain.reporting.console import Progress
from jtrain.runtime import memory, process
from jtrain.runtime.devices import DeviceBatch
from jtrain.runtime.signals import StopRequest
from jtrain.storage.checkpoints.ranking import SUSPECT
from jtrain.storage.checkpoints.writer import CheckpointWriter
from jtrain.training import steps
from jtrain.training.calls import Calls, Request
from jtrain.training.in_flight import InFlight
from jtrain.training.job import Job
from jtrain.training.metric_writer import MetricWriter
from jtrain.training.profiling import Profiler, steps_to_profile
from jtrain.training.save_clock import SaveClock
from jtrain.training.starting import Start
from jtrain.training.step_meter import StepMeter

logger = logging.getLogger(__name__)


class Loop:
    """Trains a state to the job's last step. All hosts make the same decisions at the same steps."""

    def __init__(
        self, job: Job, start: Start, log: MetricWriter, checkpoints: CheckpointWriter, stop: StopRequest
    ) -> None:
        state = start.state
        self._job = job
        self._config = job.settings
        self._log = log
        self._checkpoints = checkpoints
        self._stop = stop
        self._state = state
        self._awaits_evaluation = start.awaits_evaluation
        self._is_saved = start.is_saved
        self._has_round_stopped = False
        self.step = int(state.step)
        self._meter = StepMeter(start.unlogged, count_workers(self._config.data.workers), job.devices.peak_flops)
        self._progress = Progress(self.step, job.steps)
        self._calls = Calls(job)
        self._in_flight = InFlight(self._meter, self._progress, self._config.max_skipped)
        self._clock = SaveClock(self._config.checkpoint.every)
        jit = functools.partial(job.devices.jit, out_shardings=job.devices.shardings(state), donate=True)
        self._after_eval = jit(functools.partial(steps.after_eval, config=self._config), optimise=False)
        self._refresh = jit(steps.refresh_step)
        self._reset_for_round = jit(steps.reset_for_round)

    def run(self) -> None:
        """Train until the last step or early stopping. After a signal or an error, save what is sound and raise."""
        try:
            with contextlib.closing(self._progress), memory.explaining("training"):
                self._train()
        except Interrupted as stop:
            self._save()
            self._checkpoints.wait()
            self._stop.raise_failure()
            message = f"Stopped and saved at step {self.step}. Run the same command again to resume."
            raise Interrupted(message, stop.signal_number) from None
        except Exception:
            self._save_after_error()
            raise

    def _train(self) -> None:
        if self._awaits_evaluation:
            self._save_and_evaluate()
        if self._has_stopped_early() or self._log.is_stop_requested:
            return
        remaining = range(self.step, self._job.steps)
        profiled = steps_to_profile(self._config.profile, remaining)
        if not remaining:
            return
        profiler = Profiler(profiled, self._log.profile_folder, lambda: jax.block_until_ready(self._state))
        with contextlib.closing(profiler), self._reading(remaining) as blocks:
            for block in blocks:
                while self.step < block.steps.stop:
                    stack, servable = block.stack_at(self.step)
                    call = range(self.step, self._next_pause(servable.stop, *profiler.edges))
                    with profiler.around(call):
                        self._update(call, stack, block.examples_of(call))
                    if self._log_save_evaluate():
                        return

    @contextlib.contextmanager
    def _reading(self, remaining: range) -> Iterator[Iterator[Block]]:
        """Provide the blocks of batches for these steps, on the devices."""
        devices = self._job.devices
        size = self._calls.choose_size(self._state, self.step)
        if size > 1:
            logger.info("Each call to the devices makes up to %d updates.", size)
        reader = BlockReader(self._job.data.reader(), remaining, size)
        # Putting a batch on the devices from this thread is not waiting for data, so it comes after the timing.
        put = devices.put_for_training
        put_early, put_late = (put, dict) if devices.puts_ahead else (dict, put)
        # The other hosts could not know that a block of this one's was cut short.
        whole_only = jax.process_count() > 1
        with reader.prefetch(self._config.data.workers, put_early, devices.puts_ahead, whole_only) as blocks:
            yield self._timed(self._stop.before_failure(blocks), put_late)

    def _timed(self, blocks: Iterator[Block], put: Callable[[Any], DeviceBatch]) -> Iterator[Block]:
        while self.step < self._job.steps:
            began = time.perf_counter()
            with memory.explaining("reading the data"):
                block = next(blocks)
                # Time spent here is lost only if the device has meanwhile finished its work.
                if self._in_flight.is_done:
                    self._meter.add_wait(time.perf_counter() - began)
                block = block.map(put)
            yield block

    def _next_pause(self, *edges: int) -> int:
        """Return the first step to come that is one of `edges`, or after which the host has something to do."""
        intervals = [self._config.log_every, self._config.eval_every, self._config.checkpoint.every]
        if self._job.rounds:
            intervals.append(self._job.rounds.steps)
        due = [self._job.next_due(interval, self.step) for interval in intervals]
        return int(min(step for step in (*edges, *due) if step > self.step))

    def _update(self, call: range, stack: DeviceBatch, examples: int) -> None:
        if self._job.rounds and (self._has_round_stopped or self._is_due(self._job.rounds.steps)):
            self._begin_round()
        flops = self._calls.flops(stack)
        if flops is None:
            flops = self._compile(stack)
        request = Request(len(call), self._stop.signal_number or 0, self._clock.is_due())
        self._state, report = self._calls(self._state, stack, request)
        self.step = call.stop
        self._is_saved = False
        self._in_flight.add(call, report, examples, flops * len(call))
        # The host reads the previous call's report, so that the device always has work queued.
        self._in_flight.collect(leave=1)

    def _compile(self, stack: DeviceBatch) -> float:
        """Compile the step for a new shape of batch, and return its FLOPs. The logged speeds leave this out."""
        self._in_flight.collect()
        began = time.perf_counter()
        number = len(self._calls) + 1
        self._progress.announce(f"Compiling training shape {number}")
        flops = self._calls.compile(self._state, stack)
        logger.info("Compiled training shape %d in %.1f s.", number, time.perf_counter() - began)
        self._meter.restart_clock()
        return flops

    def _log_save_evaluate(self) -> bool:
        """Log, save and evaluate as the step requires. Return whether training has stopped early."""
        is_last = self.step == self._job.steps
        log = is_last or self._is_due(self._config.log_every)
        evaluate = is_last or self._is_due(self._config.eval_every)
        save = is_last or self._is_due(self._config.checkpoint.every) or self._in_flight.wants_save
        # One host need not wait for its signal to come back from the devices.
        signal_number = self._stop.signal_number if jax.process_count() == 1 else self._in_flight.signal_number
        interrupted = bool(signal_number) and not is_last
        if not (log or evaluate or save or interrupted):
            return False
        self._awaits_evaluation = evaluate and bool(self._job.data.validation)
        self._in_flight.collect()
        self._checkpoints.check()
        if log:
            self._log_row()
        if self._log.is_stop_requested:  # This is the last step, so it is saved and scored as that would be.
            self._awaits_evaluation = bool(self._job.data.validation)
            save = True
        if interrupted and signal_number:
            raise Interrupted("", signal_number)
        stopped = self._log.is_stop_requested
        if self._awaits_evaluation:
            self._save_and_evaluate()
            stopped = self._has_stopped_early() or self._log.is_stop_requested
            if stopped:
                self._save()
            elif not is_last:
                self._log.write_report(self.step, self._checkpoints.best_step())
        elif save:
            self._save_if_healthy()
        self._meter.restart_clock()
        return stopped

    def _is_due(self, interval: int | str) -> bool:
        return self._job.is_due(interval, self.step)

    def _log_row(self) -> None:
        row = self._meter.row()
        row["memory_gb"] = memory.peak_bytes() / 1e9
        row["epoch"] = self._job.data.plan.epochs_at(self.step)
        self._progress.log(self.step, row, self._meter.seconds_per_step)
        self._log.add_row(self.step, "train", row)
        self._meter.begin_row()

    def _save_and_evaluate(self) -> None:
        """The save comes first, so that an evaluation that is stopped or fails loses no step."""
        self._awaits_evaluation = bool(self._job.data.validation)
        self._save_if_healthy()
        if not self._awaits_evaluation:
            return
        metrics = self._evaluate()
        self._awaits_evaluation = False
        if self._is_saved:
            state = self._state
            tuned = {TUNED: state.collections.get(TUNED, {})}
            trackers = {name: getattr(state, name) for name in ("rate_scale", "plateau", "early_stopping")}
            self._log.sync()
            self._checkpoints.amend(self.step, self._marked(metrics), *self._job.devices.fetch((tuned, trackers)))
        elif math.isfinite(metrics.get("loss", math.nan)):
            self._save(metrics)
        if self.step:
            for section, metric in self._config.watched_metrics.items():
                checks.check_metric(self._job.recipe, section, metric, metrics)

    def _evaluate(self) -> dict[str, float]:
        job = self._job
        variables = self._state.swap_ema().variables
        limit = self._config.eval_examples
        process.release_freed_memory()
        with self._stop.abandoning() as poll:
            evaluation = job.evaluator.evaluate(
                variables, job.data.validation, job.data.overlaps, limit, tune=True, draw=True, poll=poll
            )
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
        """Tell whether early stopping ends the run. Where it ends only a round, note that for the next update."""
        settings = self._config.early_stopping
        bad_evaluations = int(self._state.early_stopping.bad_evaluations)
        if settings.metric is None or bad_evaluations < settings.patience:
            return False
        self._has_round_stopped = bool(self._job.rounds and self._job.rounds.stop_early)
        logger.info(
            "%s early at step %d: %s has not improved in %d evaluations.",
            *("A round ends" if self._has_round_stopped else "Stopped", self.step, settings.metric, bad_evaluations),
        )
        return not self._has_round_stopped

    def _save(self, metrics: dict[str, float] | None = None) -> None:
        if self._is_saved:
            return
        self._log.sync()
        checkpoint = self._state.as_checkpoint(self._meter.unlogged.sums, self._awaits_evaluation)
        self._checkpoints.save(self.step, checkpoint, self._marked(metrics or {}))
        self._is_saved = True
        self._clock.restart()
        self._in_flight.wants_save = False

    def _marked(self, metrics: dict[str, float]) -> dict[str, float]:
        streak = int(self._state.skipped_in_a_row)
        return metrics | ({SUSPECT: streak} if streak else {})

    def _save_if_healthy(self) -> None:
        """Weights that give NaN may be about to end the run, and must not replace the last good checkpoint."""
        if not self._state.skipped_in_a_row or self.step == self._job.steps:
            self._save()

    def _save_after_error(self) -> None:
        """Try to save. With several hosts that is impossible, because the others may know nothing of the error."""
        if self._is_saved or self._in_flight.has_diverged or jax.process_count() > 1:
            return
        # If the state was lost in a failed step, or the disk is the cause, the first error is the one to report.
        with contextlib.suppress(Exception):
            self._in_flight.collect()
            self._save_if_healthy()
            self._checkpoints.wait()
            if self._is_saved:
                logger.info("The run must stop. It is saved at step %d.", self.step)

    def _begin_round(self) -> None:
        job = self._job
        self._in_flight.collect()
        self._save()  # A half-refreshed state cannot be saved, so a run that stops in this pass resumes from before it.
        source = job.data.training
        plan = plan_single_pass(source.buckets(), self._config.batch_size)
        reader = BatchReader(source, plan, job.devices.share(self._config.batch_size), None, job.data.skips_bad_rows)
        prefetching = reader.prefetch(
            range(len(plan)), self._config.data.workers, job.devices.put, job.devices.puts_ahead
        )
        with self._stop.abandoning() as poll, prefetching as batches:
            for batch in batches:
                self._state = jax.block_until_ready(self._refresh(self._state, batch))
                poll()
        self._state = self._reset_for_round(self._state)
        self._has_round_stopped = False
        self._meter.restart_clock()
