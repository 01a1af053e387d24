"""The SPICE metric, through pycocoevalcap. The user must install that package, Java and two jars."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

from jtrain.errors import InputError, name_extra

_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")


def check_installed() -> None:
    """Raise an error that lists whatever is missing. Otherwise pycocoevalcap would download the jars itself."""
    missing = []
    if not shutil.which("java"):
        missing.append("Java 8 to 13, as `java` on PATH")
    if folder := _jar_folder():
        missing += [f"{jar}, from Stanford CoreNLP 3.6.0, in {folder}" for jar in _JARS if not (folder / jar).is_file()]
    else:
        missing += [name_extra("spice"), f"{' and '.join(_JARS)}, in pycocoevalcap's spice/lib"]
    if missing:
        raise InputError("SPICE needs these, and jtrain downloads none of them:\n  " + "\n  ".join(missing))


def score_spice(candidates: list[str], references: list[list[str]]) -> list[float]:
    """Return each candidate's F-score. Every call starts Java."""
    check_installed()
    from pycocoevalcap.spice.spice import Spice

    try:
        _, scores = Spice().compute_score(
            dict(enumerate(references)), {row: [candidate] for row, candidate in enumerate(candidates)}
        )
    except (subprocess.CalledProcessError, OSError) as error:
        raise InputError(f"SPICE has failed: {error}. It needs Java 8 to 13, and to write in its own folder.") from None
    return [score["All"]["f"] for score in scores]


def _jar_folder() -> Path | None:
    package = importlib.util.find_spec("pycocoevalcap")
    return Path(next(iter(package.submodule_search_locations or [""])), "spice", "lib") if package else None
