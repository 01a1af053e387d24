"""The metrics that a user names in `metrics.own`, such as those of the package aac-metrics."""

from collections.abc import Mapping, Sequence

from jtrain.errors import InputError
from jtrain.user_code import import_named


def metric_name(path: str) -> str:
    return path.rpartition(":")[2]


def check_importable(paths: Sequence[str]) -> None:
    """Report a mistyped name before training, and not at its first evaluation."""
    for path in paths:
        if not callable(import_named("metric", path)):
            raise InputError(f"metrics.own names {path}, which is not a function.")


def score(path: str, candidates: list[str], references: list[list[str]]) -> dict[str, float]:
    """Call one function. It returns a number or numbers by name or, as aac-metrics does, a tuple that begins so."""
    result = import_named("metric", path)(candidates, references)
    corpus = result[0] if isinstance(result, tuple) and result else result
    named = corpus if isinstance(corpus, Mapping) else {metric_name(path): corpus}
    try:
        return {str(name): float(value) for name, value in named.items()}
    except (TypeError, ValueError):
        raise InputError(f"The metric {path} must return one number for the whole set, or several by name.") from None
