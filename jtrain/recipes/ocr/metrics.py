"""Scores of predicted lines against their labels."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from jtrain.recipes.ocr.reading import Reading

_SURE = 0.9


class Verdict(NamedTuple):
    edits: int
    suspect_label: bool
    """The model disagrees with the label, and is sure of every character that it read."""


def judge(label: str, reading: Reading) -> Verdict:
    edits = Levenshtein.distance(label, reading.text)
    return Verdict(edits, edits > 0 and not reading.truncated and least_confidence(reading) >= _SURE)


def least_confidence(reading: Reading) -> float:
    return min(reading.confidences, default=reading.confidence)


def find_confusions(pairs: Mapping[int, tuple[str, str]]) -> dict[tuple[str, str], list[int]]:
    """Map each (label's, prediction's) character to the line of each such edit, commonest first. "" is none."""
    found = collections.defaultdict(list)
    for index, (label, prediction) in pairs.items():
        for edit in Levenshtein.editops(label, prediction):
            wanted = "" if edit.tag == "insert" else label[edit.src_pos]
            found[wanted, "" if edit.tag == "delete" else prediction[edit.dest_pos]].append(index)
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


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
