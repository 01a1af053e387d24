"""SIGTERM and Ctrl-C as requests to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

import jax
from jax.experimental import multihost_utils


class StopRequest:
    """Remembers a stop signal until the loop can act on it, between two steps."""

    def __init__(self) -> None:
        self.signal_number: int | None = None

    def is_due(self, step: int) -> bool:
        """Tell whether to stop after this step. Every host must ask at every step, and all get the same answer."""
        if not jax.distributed.is_initialized():
            return self.signal_number is not None
        return multihost_utils.reached_preemption_sync_point(step)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.signal_number = number
        # A second Ctrl-C need not wait for the step.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if jax.distributed.is_initialized():
            os.kill(os.getpid(), signal.SIGTERM)


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    """Install the signal handlers, and put the earlier ones back afterwards."""
    request = StopRequest()
    # With several hosts, JAX handles SIGTERM itself: it tells the other hosts, and picks a step that none has passed.
    numbers = [signal.SIGINT] if jax.distributed.is_initialized() else [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # Python delivers signals to the main thread alone.
    previous = {number: signal.signal(number, request._receive) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
