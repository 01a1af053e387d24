"""The numbers in a row of the training log, gathered from the steps' reports."""

import logging
import time

from jtrain.contract.terms import MetricAccumulator, Term
from jtrain.training.steps import StepReport

logger = logging.getLogger(__name__)

_MAX_WAIT_SHARE = 0.1
# Over fewer steps or seconds, the share of waiting is mostly chance.
_MIN_STEPS, _MIN_WAIT_SECONDS = 10, 1.0


class StepMeter:
    """Keeps the means since the last logged row. Speeds leave out compiling, evaluating and saving.

    It warns once if the device spends much of its time waiting for data. `workers` is the number that read it.
    """

    def __init__(self, unlogged: MetricAccumulator, workers: int) -> None:
        self.unlogged, self._workers = unlogged, workers
        self._pending_wait, self._all_waited, self._has_warned = 0.0, 0.0, False
        self.latest: StepReport | None = None
        self._examples, self._seconds, self._waited = 0, 0.0, 0.0
        self._all_steps, self._all_seconds = 0, 0.0
        self._mark = time.perf_counter()

    @property
    def seconds_per_step(self) -> float:
        return self._all_seconds / max(self._all_steps, 1)

    def restart_clock(self) -> None:
        """Leave out the time since the last report, and any waiting in it, such as that for the very first batch."""
        self._mark, self._pending_wait = time.perf_counter(), 0.0

    def add_wait(self, seconds: float) -> None:
        self._pending_wait += seconds

    def add(self, report: StepReport, examples: int) -> None:
        elapsed = time.perf_counter() - self._mark
        self._mark += elapsed
        self._examples, self._seconds = self._examples + examples, self._seconds + elapsed
        self._all_steps, self._all_seconds = self._all_steps + 1, self._all_seconds + elapsed
        self._waited, self._all_waited = self._waited + self._pending_wait, self._all_waited + self._pending_wait
        self.latest, self._pending_wait = report, 0.0
        self._warn_if_starved()
        if not report.skipped_in_a_row:
            self.unlogged.add(report.terms | {"gradient_norm": Term(report.gradient_norm, 1.0, weight=0)})

    def row(self) -> dict[str, float]:
        """Return the metrics of the row that is being gathered."""
        assert self.latest is not None
        return self.unlogged.means() | {
            "learning_rate": float(self.latest.learning_rate),
            "skipped": int(self.latest.skipped),
            "examples_per_second": self._examples / self._seconds,
            "data_wait": min(self._waited / self._seconds, 1.0),
        }

    def begin_row(self) -> None:
        """Reset the sums, once a row has been logged."""
        self.unlogged = MetricAccumulator()
        self._examples, self._seconds, self._waited = 0, 0.0, 0.0

    def _warn_if_starved(self) -> None:
        is_early = self._all_steps < _MIN_STEPS or self._all_waited < _MIN_WAIT_SECONDS
        if self._has_warned or is_early or self._all_waited <= _MAX_WAIT_SHARE * self._all_seconds:
            return
        self._has_warned = True
        logger.warning(
            "Training has spent %.0f%% of its time waiting for data. If cores are idle, raise --config.data.workers "
            "above %d. If not, put the data and JTRAIN_CACHE on a local disk, or use a host with more cores.",
            *(100 * self._all_waited / self._all_seconds, self._workers),
        )
