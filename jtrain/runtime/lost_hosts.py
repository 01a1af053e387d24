"""Ending soon, and with a message, when another host has died or cannot be reached.

A host learns of that in one of two ways. A collective fails, which raises an error. Or XLA aborts the process: at once
if host 0 has died, and otherwise when the other's heartbeats have stopped. JAX cannot recover from either.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import logging
import os
import re
import signal
import threading
from collections.abc import Iterator
from typing import NoReturn

import jax

from jtrain.errors import Interrupted

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 30
"""How long a host may be silent. XLA sends heartbeats from a thread of its own, so a busy host is not silent."""

# Added to the heartbeat's limit, this stays under a minute.
_EXIT_SECONDS = 20

_NOT_CONNECTED = (
    "The hosts have not connected. Start all of them within five minutes, each with its own hosts.id, and check that "
    "the port of hosts.coordinator is free on host 0 and that the others can reach it."
)
_REMEDY = "Its output may say why. The checkpoints are intact: run the same command again on every host to resume."
_LOST = f"Another host has died or cannot be reached. {_REMEDY}"
_ABORTED = f"XLA has ended this process, as it does when another host has died or cannot be reached. {_REMEDY}"
_FAILED_COLLECTIVE = re.compile(r"Gloo .*failed|NCCL .*(remote process|network error)|CoordinationService")

_ending = threading.Lock()
_abort_message = _NOT_CONNECTED


@contextlib.contextmanager
def connecting() -> Iterator[None]:
    """Explain XLA's aborts from now on: inside the block as a failure to connect, and after it as a lost host."""
    global _abort_message
    # Python's own handlers run later, in the main thread, and an abort does not wait for that. JAX has a callback for
    # missed heartbeats, but one that is written in Python crashes.
    ctypes.CDLL(None).signal(signal.SIGABRT, _on_abort)
    yield
    _abort_message = _ABORTED


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """End the process if a collective in the block fails. After any other error, do not keep the others waiting."""
    try:
        yield
    except Interrupted:
        raise  # All hosts stop at the same point.
    except BaseException as error:
        if jax.distributed.is_initialized():
            if _FAILED_COLLECTIVE.search(str(error)):
                _end(f"{str(error.__cause__ or error).strip()}\n", _LOST)
            atexit.register(_limit_exit)
        raise


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_abort(number: int) -> None:
    _end("", _abort_message)


def _end(details: str, message: str) -> NoReturn:
    """Print the message and exit. Cleaning up would wait for the host that is gone."""
    with _ending:
        try:
            os.write(2, f"{details}Error: {message}\n".encode())
            logger.info("%s", message, extra={"shown_elsewhere": True})
        finally:
            os._exit(1)


def _limit_exit() -> None:
    """At exit JAX waits five minutes for the other hosts, which may meanwhile be waiting for this one in a step."""
    faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=os.open(os.devnull, os.O_WRONLY))
