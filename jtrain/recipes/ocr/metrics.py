"""Scores of predicted lines against their labels."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein


def score_lines(labels: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    pairs = list(zip(labels, predictions, strict=True))
    return {
        "cer": _error_rate(pairs),
        "wer": _error_rate([(label.split(), prediction.split()) for label, prediction in pairs]),
        "exact": sum(label == prediction for label, prediction in pairs) / len(pairs),
        "per_char": sum(_positional_accuracy(*pair) for pair in pairs) / len(pairs),
    }


def _error_rate(pairs: Sequence[tuple[Sequence[str], Sequence[str]]]) -> float:
    """All edits over all of the labels' symbols, so that long lines weigh more."""
    return sum(Levenshtein.distance(*pair) for pair in pairs) / max(sum(len(label) for label, _ in pairs), 1)


def _positional_accuracy(label: str, prediction: str) -> float:
    """VietOCR's measure, which is not 1 - CER: one lost character spoils the rest, and a surplus tail is free."""
    return sum(map(str.__eq__, label, prediction)) / len(label) if label else float(not prediction)
