"""The errors that a user can put right. The command line prints them without a traceback."""

import difflib
import pkgutil
import shlex
import sys
from collections.abc import Iterable
from typing import Any

EXTRAS = {
    "torch": ["torch>=2.7"],
    "dicom": ["pydicom>=3"],
    "onnx": ["onnx>=1.16", "onnxruntime"],
    "kaldi": ["kaldi_native_io"],
    "spice": ["pycocoevalcap"],
}
"""As in pyproject.toml. Named one by one, they install the same way wherever jtrain itself came from."""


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


def name_extra(extra: str) -> str:
    """Complete a sentence such as "This needs ...", with a command for this very environment."""
    return f"the extra `{extra}`. Install it: {shlex.join([sys.executable, '-m', 'pip', 'install', *EXTRAS[extra]])}"


def import_named(role: str, name: str) -> Any:
    """Return the object that a user has named as `package.module:name`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"The {role} {name} cannot be imported: {error}. Is its module installed, or in the working directory?"
        ) from None
