"""CIDEr-D, BLEU and ROUGE-L as pycocoevalcap defines them, and the word error rate."""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence

from rapidfuzz.distance import LCSseq, Levenshtein

Sentence = Sequence[Hashable]
References = Sequence[Sentence]
Pairs = Iterable[tuple[Sentence, References]]
Ngram = tuple[Hashable, ...]

ORDERS = (1, 2, 3, 4)
LENGTH_SIGMA = 6
_ROUGE_BETA = 1.2


def count_ngrams(sentence: Sentence, order: int) -> collections.Counter[Ngram]:
    return collections.Counter(tuple(sentence[start : start + order]) for start in range(len(sentence) - order + 1))


class Cider:
    """CIDEr-D (Vedantam et al., 2015). `corpus` holds each clip's references, and gives the document frequencies."""

    def __init__(self, corpus: Sequence[References]) -> None:
        self.clips = len(corpus)
        self.frequencies = collections.Counter[Ngram]()
        for references in corpus:
            self.frequencies.update({ngram for text in references for n in ORDERS for ngram in count_ngrams(text, n)})

    def idf(self, ngram: Ngram) -> float:
        """Return the inverse document frequency."""
        return math.log(self.clips / max(self.frequencies[ngram], 1))

    def score(self, candidate: Sentence, references: References) -> float:
        total = 0.0
        for order in ORDERS:
            ours = self._tf_idf(candidate, order)
            for reference in references:
                theirs = self._tf_idf(reference, order)
                overlap = sum(min(weight, theirs[x]) * theirs[x] for x, weight in ours.items() if x in theirs)
                norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
                penalty = math.exp(-((len(candidate) - len(reference)) ** 2) / (2 * LENGTH_SIGMA**2))
                total += overlap / norms * penalty if norms else 0
        return 10 * total / len(ORDERS) / len(references)

    def _tf_idf(self, sentence: Sentence, order: int) -> dict[Ngram, float]:
        return {ngram: count * self.idf(ngram) for ngram, count in count_ngrams(sentence, order).items()}


def bleu(pairs: Pairs) -> list[float]:
    """Return BLEU-1 to BLEU-4 of a whole corpus (Papineni et al., 2002)."""
    hits, totals, closest = [0] * len(ORDERS), [0] * len(ORDERS), 0
    for candidate, references in pairs:
        closest += min((abs(len(reference) - len(candidate)), len(reference)) for reference in references)[1]
        for order in ORDERS:
            ngrams, allowed = count_ngrams(candidate, order), collections.Counter[Ngram]()
            for reference in references:
                allowed |= count_ngrams(reference, order)
            hits[order - 1] += (ngrams & allowed).total()
            totals[order - 1] += ngrams.total()
    precisions = [*map(_smoothed_ratio, hits, totals)]
    # The number of unigrams is the candidates' total length.
    brevity = math.exp(min(1 - 1 / _smoothed_ratio(totals[0], closest), 0))
    return [brevity * math.prod(precisions[:order]) ** (1 / order) for order in ORDERS]


def _smoothed_ratio(part: int, whole: int) -> float:
    return (part + 1e-15) / (whole + 1e-9)


def rouge_l(candidate: Sentence, references: References) -> float:
    """Return ROUGE-L (Lin, 2004). The best precision and the best recall may come from different references."""
    common = [LCSseq.similarity(candidate, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(count / len(reference) for count, reference in zip(common, references, strict=True))
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def word_error_rate(pairs: Pairs) -> float:
    """Return total edits over total words, comparing each candidate with its nearest reference."""
    nearest = [min((Levenshtein.distance(ours, theirs), len(theirs)) for theirs in texts) for ours, texts in pairs]
    return sum(edits for edits, _ in nearest) / sum(words for _, words in nearest)


def score_captions(candidates: Sequence[Sentence], references: Sequence[References]) -> dict[str, float]:
    """Return every metric by name. CIDEr is NaN for a single clip, since every inverse document frequency is 0."""
    pairs, cider = list(zip(candidates, references, strict=True)), Cider(references)
    return {
        "cider": sum(map(cider.score, candidates, references)) / len(pairs) if len(pairs) > 1 else math.nan,
        **{f"bleu_{order}": value for order, value in zip(ORDERS, bleu(pairs), strict=True)},
        "rouge_l": sum(map(rouge_l, candidates, references)) / len(pairs),
        "wer": word_error_rate(pairs),
    }
