"""Text2Scene's scene-graph scores: how well a predicted layout matches the true one.

Unigram scores compare single objects, and bigram scores compare pairs of overlapping objects.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jtrain.recipes.layout.data.dataset import Layout
from jtrain.recipes.layout.data.grid import EPSILON

_BIGRAM = ("bigram_f3", "bigram_precision", "bigram_recall", "bigram_coord")
SCORES = (
    *("unigram_f3", "unigram_precision", "unigram_recall", "unigram_coord", "scale", "ratio", *_BIGRAM),
    *(f"{name}_corrected" for name in ("scale", "ratio", *_BIGRAM)),
)

_SIGMA = 0.2
_RECALL_WEIGHT = 9


class Graph:
    """A layout's objects and its pairs of overlapping objects, both sorted into the order of greedy matching."""

    def __init__(self, layout: Layout) -> None:
        x, y, _, _ = layout.boxes.T
        self.layout = classes, boxes = layout.select(np.lexsort((y, x, layout.classes)))
        self.centres, self.sizes = np.hsplit(boxes, 2)
        low, high = np.hsplit(self.layout.corners(), 2)
        overlaps = (np.minimum(high[:, None], high) > np.maximum(low[:, None], low)).all(-1)
        first, second = pairs = np.array(np.triu(overlaps, 1).nonzero())
        x, y = (self.centres[first] - self.centres[second]).astype(float).T
        polar = np.array([np.sqrt(x * x + y * y + EPSILON), np.arctan2(y, x) / (2 * np.pi) + 0.5], np.float32)
        order = np.lexsort((polar[1], polar[0], classes[second], classes[first]))
        self.pairs: Int[np.ndarray, "pairs 2"] = pairs.T[order]
        self.pair_classes = classes[self.pairs]
        self.polar: Float[np.ndarray, "pairs 2"] = polar.T[order]
        """Each pair's distance, and its direction in turns."""


class Matches:
    """A greedy matching, as in the original: each prediction takes the most similar free candidate, however far it is.

    Attributes:
        predicted, true: For each match, its index in the predicted graph and in the true graph.
        scores: F3, precision, recall and the mean similarity, with `kind` as the prefix of their names.
    """

    def __init__(self, kind: str, allowed: Bool[np.ndarray, "p t"], similarity: Float[np.ndarray, "p t"]) -> None:
        self.predicted, self.true = [], []
        free = np.where(allowed, similarity, -1)
        for row, candidates in enumerate(free):
            if candidates.max(initial=-1) >= 0:
                self.predicted.append(row)
                self.true.append(column := candidates.argmax())
                free[:, column] = -1
        precision, recall = (len(self.true) / max(total, 1) for total in allowed.shape)
        f3 = (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision + EPSILON)
        coord = sum(similarity[self.predicted, self.true].tolist()) / max(len(self.true), 1)
        self.scores = {
            f"{kind}_f3": f3,
            f"{kind}_precision": precision,
            f"{kind}_recall": recall,
            f"{kind}_coord": coord,
        }


class Comparison:
    """Matches a predicted layout to the true one, and scores it. A score that leaves this scene out is NaN."""

    def __init__(self, predicted_layout: Layout, true_layout: Layout) -> None:
        self.predicted, self.true = predicted, true = Graph(predicted_layout), Graph(true_layout)
        similarity = _gaussian(predicted.centres[:, None] - true.centres).prod(-1)
        self.objects = Matches("unigram", predicted.layout.classes[:, None] == true.layout.classes, similarity)
        distance, angle = np.moveaxis(np.abs(predicted.polar[:, None] - true.polar), -1, 0)
        similarity = _gaussian(distance) * _gaussian(np.minimum(angle, 1 - angle))
        self.pairs = Matches("bigram", (predicted.pair_classes[:, None] == true.pair_classes).all(-1), similarity)

        bigram = self.pairs.scores
        corrected = {f"{name}_corrected": score if len(true.pairs) else np.nan for name, score in bigram.items()}
        if len(predicted.centres) and not len(true.pairs):
            bigram = dict.fromkeys(bigram, np.nan) | {"bigram_f3": 0.0}
        sizes = _size_scores(predicted.sizes[self.objects.predicted], true.sizes[self.objects.true])
        self.scores = self.objects.scores | sizes | corrected | bigram


def mean_scores(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """Average each score over the scenes for which it is not NaN."""
    table = np.array([[comparison.scores[name] for name in SCORES] for comparison in comparisons])
    return dict(zip(SCORES, np.ma.masked_invalid(table).mean(0).filled(np.nan).tolist(), strict=True))


def _size_scores(predicted: Float[np.ndarray, "n 2"], true: Float[np.ndarray, "n 2"]) -> dict[str, float]:
    """Compare the widths and heights of the matched objects.

    The original multiplies over the matches, and compares unbounded ratios. The corrected scores do neither.
    """
    width, height = np.stack([predicted, true], 1).T
    measures = np.sqrt(width * height + EPSILON), width / (height + EPSILON), width / (width + height + EPSILON)
    scale, ratio, share = (_gaussian(measure[0] - measure[1]) for measure in measures)
    scores = (scale.prod(), ratio.prod(), scale.mean(), share.mean()) if len(true) else (0,) * 4
    return dict(zip(("scale", "ratio", "scale_corrected", "ratio_corrected"), map(float, scores), strict=True))


def _gaussian(differences: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.exp(-0.5 * np.square(differences.astype(float) / _SIGMA))
