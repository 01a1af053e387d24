"""Printing a command's results and its last message, where stdout may be full and the terminal closed."""

import contextlib
import os
import sys
from typing import Any

from jtrain.errors import TrainingError
from jtrain.system_text import as_utf8


def print_result(text: str) -> None:
    try:
        print(as_utf8(text).decode(), flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TrainingError(
            f"Cannot write the output: {error.strerror}. Free some space, or send it elsewhere."
        ) from None


def print_row(row: dict[str, Any]) -> None:
    from jtrain.storage.run_folder import json_line

    print_result(json_line(row))


def print_message(message: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may be closed.
        print(message, file=sys.stderr)


def drop_unwritable_output() -> None:
    """Python would try again at exit, complain, and change the exit code."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
