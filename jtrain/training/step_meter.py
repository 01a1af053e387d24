"""The numbers in a row of the training log, gathered from the steps' reports."""

import time

from jtrain.contract.terms import MetricAccumulator, Term
from jtrain.training.steps import StepReport


class StepMeter:
    """Keeps the means since the last logged row. Speeds leave out compiling, evaluating and saving."""

    def __init__(self, unlogged: MetricAccumulator) -> None:
        self.unlogged = unlogged
        self.latest: StepReport | None = None
        self._examples, self._seconds, self._waited = 0, 0.0, 0.0
        self._all_steps, self._all_seconds = 0, 0.0
        self._mark = time.perf_counter()

    @property
    def seconds_per_step(self) -> float:
        return self._all_seconds / max(self._all_steps, 1)

    def restart_clock(self) -> None:
        self._mark = time.perf_counter()

    def add_wait(self, seconds: float) -> None:
        self._waited += seconds

    def add(self, report: StepReport, examples: int) -> None:
        elapsed = time.perf_counter() - self._mark
        self._mark += elapsed
        self._examples, self._seconds = self._examples + examples, self._seconds + elapsed
        self._all_steps, self._all_seconds = self._all_steps + 1, self._all_seconds + elapsed
        self.latest = report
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
