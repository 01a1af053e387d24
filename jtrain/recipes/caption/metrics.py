"""CIDEr-D, BLEU and ROUGE-L as pycocoevalcap defines them, and the word error rate."""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence

from rapidfuzz.distance import LCSseq, Levenshtein

Sentence = Sequence[Hashable]
References = Sequence[Sentence]
Gram = tuple[Hashable, ...]

ORDERS = (1, 2, 3, 4)
LENGTH_SIGMA = 6
_ROUGE_BETA = 1.2


def count_grams(sentence: Sentence, order: int) -> collections.Counter[Gram]:
    return collections.Counter(tuple(sentence[start : start + order]) for start in range(len(sentence) - order + 1))


class Cider:
    """CIDEr-D (Vedantam et al., 2015), with the document frequencies of `corpus`, which has each clip's references."""

    def __init__(self, corpus: Sequence[References]) -> None:
        self.clips = len(corpus)
        self.frequencies = collections.Counter[Gram]()
        for references in corpus:
            self.frequencies.update({gram for text in references for n in ORDERS for gram in count_grams(text, n)})

    def rarity(self, gram: Gram) -> float:
        return math.log(self.clips / max(self.frequencies[gram], 1))

    def score(self, candidate: Sentence, references: References) -> float:
        total = 0.0
        for order in ORDERS:
            ours = self._weigh(candidate, order)
            for reference in references:
                theirs = self._weigh(reference, order)
                overlap = sum(
                    min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs
                )
                norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
                penalty = math.exp(-((len(candidate) - len(reference)) ** 2) / (2 * LENGTH_SIGMA**2))
                total += overlap / norms * penalty if norms else 0
        return 10 * total / len(ORDERS) / len(references)

    def _weigh(self, sentence: Sentence, order: int) -> dict[Gram, float]:
        return {gram: count * self.rarity(gram) for gram, count in count_grams(sentence, order).items()}


def bleu(pairs: Iterable[tuple[Sentence, References]]) -> list[float]:
    """Return BLEU-1 to BLEU-4 of a whole corpus (Papineni et al., 2002)."""
    hits, totals, length, closest = [0] * len(ORDERS), [0] * len(ORDERS), 0, 0
    for candidate, references in pairs:
        length += len(candidate)
        closest += min((abs(len(reference) - len(candidate)), len(reference)) for reference in references)[1]
        for order in ORDERS:
            grams, allowed = count_grams(candidate, order), collections.Counter[Gram]()
            for reference in references:
                allowed |= count_grams(reference, order)
            hits[order - 1] += (grams & allowed).total()
            totals[order - 1] += grams.total()
    precisions = [*map(_smoothed_ratio, hits, totals)]
    brevity = math.exp(min(1 - 1 / _smoothed_ratio(length, closest), 0))
    return [brevity * math.prod(precisions[:order]) ** (1 / order) for order in ORDERS]


def _smoothed_ratio(part: int, whole: int) -> float:
    return (part + 1e-15) / (whole + 1e-9)


def rouge_l(candidate: Sentence, references: References) -> float:
    """The best precision and the best recall may come from different references."""
    common = [LCSseq.similarity(candidate, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(count / len(reference) for count, reference in zip(common, references, strict=True))
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def word_error_rate(pairs: Iterable[tuple[Sentence, References]]) -> float:
    """All edits over all words, taking for each clip the reference that needs the fewest."""
    nearest = [min((Levenshtein.distance(ours, theirs), len(theirs)) for theirs in texts) for ours, texts in pairs]
    return sum(edits for edits, _ in nearest) / sum(words for _, words in nearest)


def score_captions(candidates: Sequence[Sentence], references: Sequence[References]) -> dict[str, float]:
    """CIDEr is NaN for a single clip, in which every phrase is as common as can be, and so weighs nothing."""
    pairs, cider = list(zip(candidates, references, strict=True)), Cider(references)
    return {
        "cider": sum(cider.score(*pair) for pair in pairs) / len(pairs) if len(pairs) > 1 else math.nan,
        **{f"bleu_{order}": value for order, value in zip(ORDERS, bleu(pairs), strict=True)},
        "rouge_l": sum(rouge_l(*pair) for pair in pairs) / len(pairs),
        "wer": word_error_rate(pairs),
    }
