"""Text2Scene's scene-graph scores: how well a layout's objects and overlapping pairs match the truth's."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jtrain.recipes.layout.grid import EPSILON
from jtrain.recipes.layout.scenes import Layout

_BIGRAM = ("bigram_f3", "bigram_precision", "bigram_recall", "bigram_coord")
SCORES = (
    *("unigram_f3", "unigram_precision", "unigram_recall", "unigram_coord", "scale", "ratio", *_BIGRAM),
    *(f"{name}_corrected" for name in ("scale", "ratio", *_BIGRAM)),
)

_SIGMA = 0.2
_RECALL_WEIGHT = 9


class Graph:
    """A layout's objects and overlapping pairs, each in the order in which they choose their matches."""

    def __init__(self, layout: Layout) -> None:
        boxes = layout.boxes.astype(np.float32)
        order = np.lexsort((boxes[:, 1], boxes[:, 0], layout.classes))
        self.layout = classes, boxes = Layout(layout.classes, boxes).select(order)
        self.centres, self.sizes = boxes[:, :2], boxes[:, 2:]
        low, high = np.maximum(self.centres - self.sizes / 2, 0), np.minimum(self.centres + self.sizes / 2, 1)
        overlaps = (np.minimum(high[:, None], high) > np.maximum(low[:, None], low)).all(-1)
        pairs = np.argwhere(np.triu(overlaps, 1))
        x, y = (self.centres[pairs[:, 0]] - self.centres[pairs[:, 1]]).astype(float).T
        polar = np.stack([np.sqrt(x * x + y * y + EPSILON), np.arctan2(y, x) / (2 * np.pi) + 0.5], 1).astype(np.float32)
        order = np.lexsort((polar[:, 1], polar[:, 0], classes[pairs[:, 1]], classes[pairs[:, 0]]))
        self.pairs: Int[np.ndarray, "pairs 2"] = pairs[order]
        self.polar: Float[np.ndarray, "pairs 2"] = polar[order]
        """Each pair's distance, and its direction in turns."""


class Matches(NamedTuple):
    predicted: list[int]
    true: list[int]
    closeness: list[float]

    def scores(self, kind: str, predicted: int, true: int) -> dict[str, float]:
        count = len(self.true)
        precision, recall = count / max(predicted, 1), count / max(true, 1)
        f3 = (1 + _RECALL_WEIGHT) * precision * recall / (recall + _RECALL_WEIGHT * precision + EPSILON)
        scores = {"f3": f3, "precision": precision, "recall": recall, "coord": sum(self.closeness) / max(count, 1)}
        return {f"{kind}_{name}": score for name, score in scores.items()}


@dataclasses.dataclass
class Comparison:
    predicted: Graph
    true: Graph

    @functools.cached_property
    def objects(self) -> Matches:
        ours, true = self.predicted, self.true
        closeness = _gaussian(ours.centres[:, None] - true.centres).prod(-1)
        return _match(ours.layout.classes[:, None] == true.layout.classes, closeness)

    @functools.cached_property
    def pairs(self) -> Matches:
        ours, true = self.predicted, self.true
        apart = np.abs(ours.polar[:, None] - true.polar)
        closeness = _gaussian(apart[..., 0]) * _gaussian(np.minimum(apart[..., 1], 1 - apart[..., 1]))
        return _match((ours.layout.classes[ours.pairs][:, None] == true.layout.classes[true.pairs]).all(-1), closeness)

    @functools.cached_property
    def scores(self) -> dict[str, float]:
        """A score that leaves this scene out is NaN."""
        ours, true = self.predicted, self.true
        scores = self.objects.scores("unigram", len(ours.centres), len(true.centres)) | self._size_scores()
        bigram = self.pairs.scores("bigram", len(ours.pairs), len(true.pairs))
        scores |= {f"{name}_corrected": score if len(true.pairs) else math.nan for name, score in bigram.items()}
        if len(ours.centres) and not len(true.pairs):
            bigram = dict.fromkeys(bigram, math.nan) | {"bigram_f3": 0.0}
        return scores | bigram

    def _size_scores(self) -> dict[str, float]:
        """The original multiplies over the matches, and compares unbounded ratios. The corrected scores do neither."""

        def measures(sizes: Float[np.ndarray, "n 2"]) -> Float[np.ndarray, "3 n"]:
            width, height = sizes.T
            scale = np.sqrt(width * height + EPSILON)
            return np.stack([scale, width / (height + EPSILON), width / (width + height + EPSILON)])

        names = "scale", "ratio", "scale_corrected", "ratio_corrected"
        if not self.objects.true:
            return dict.fromkeys(names, 0.0)
        apart = measures(self.predicted.sizes[self.objects.predicted]) - measures(self.true.sizes[self.objects.true])
        scale, ratio, share = _gaussian(apart)
        return dict(zip(names, map(float, (scale.prod(), ratio.prod(), scale.mean(), share.mean())), strict=True))


def compare(predicted: Layout, true: Layout) -> Comparison:
    return Comparison(Graph(predicted), Graph(true))


def mean_scores(comparisons: Sequence[Comparison]) -> dict[str, float]:
    table = np.array([[comparison.scores[name] for name in SCORES] for comparison in comparisons])
    return dict(zip(SCORES, np.ma.masked_invalid(table).mean(0).filled(np.nan).tolist(), strict=True))


def _gaussian(differences: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    return np.exp(-0.5 * np.square(differences.astype(float) / _SIGMA))


def _match(allowed: Bool[np.ndarray, "predicted true"], closeness: Float[np.ndarray, "predicted true"]) -> Matches:
    """Each prediction in turn takes the closest that is left, however far. This is not the best assignment."""
    matches, is_free = Matches([], [], []), np.ones(allowed.shape[1], bool)
    for row in range(len(allowed)):
        if (candidates := allowed[row] & is_free).any():
            column = int(np.where(candidates, closeness[row], -1).argmax())
            is_free[column] = False
            matches.predicted.append(row)
            matches.true.append(column)
            matches.closeness.append(float(closeness[row, column]))
    return matches
