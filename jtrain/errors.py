"""The errors that a user can put right. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """A mistake in a config, a file or a command. The message names the place, the cause and the remedy."""


class TrainingError(Exception):
    """A run cannot go on, because it diverged or cannot write. Its earlier checkpoints are whole."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after it had saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the known name that looks most like `name`."""
    return difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
