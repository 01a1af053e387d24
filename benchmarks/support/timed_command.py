"""Runs one command of whichever jtrain is on the path, and prints how long it spent compiling.

`cold_start` runs this beside an earlier commit too, so it uses only the command line's entry point.
"""

import json
import logging
import sys
import time

import jax

from benchmarks.support.spans import covered_seconds
from jtrain.main import main


class _FirstStep(logging.Handler):
    """Notes when the first row of the training log is printed."""

    when: float | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if self.when is None and record.getMessage().startswith("step "):
            self.when = time.time()


if __name__ == "__main__":
    spans: list[tuple[float, float]] = []  # Tracing one function includes tracing those that it calls.

    def note(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))

    jax.monitoring.register_event_time_span_listener(note)
    first_step = _FirstStep()
    logging.getLogger("jtrain").addHandler(first_step)
    code = main(sys.argv[1:])
    print(json.dumps({"compile_seconds": round(covered_seconds(spans), 1), "first_row_at": first_step.when}))
    sys.exit(code)
