"""Per-task metrics. One that is undefined for the data is NaN.

Each task's logits are sorted once, and every metric is counted from that. scikit-learn, which the tests compare with,
would sort and check them again for each metric, and take minutes on a thousand classes.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

_AVERAGED = ("auroc", "auprc", "log_loss", "f1", "precision", "recall", "accuracy")
_TASKS_AT_A_TIME = 64
# With more steps than this in the ROC curve, a bootstrap is slow, and DeLong's normal approximation is as good.
_MAX_BOOTSTRAP_STEPS = 100
# scikit-learn clips probabilities at the machine's epsilon.
_MAX_LOSS = -math.log(np.finfo(float).eps)


class Cases(NamedTuple):
    """The binary labels of one task, each with the model's logit. Every rater's vote is a case of its own."""

    truth: Bool[np.ndarray, " n"]
    logits: Float[np.ndarray, " n"]

    @property
    def can_rank(self) -> bool:
        """Whether ranking metrics are defined: both classes occur, and every logit is finite."""
        return bool(0 < np.count_nonzero(self.truth) < len(self.truth) and np.isfinite(self.logits).all())

    def sorted_logits(self) -> tuple[Float[np.ndarray, " positives"], Float[np.ndarray, " negatives"]]:
        """Return the logits of the positives and of the negatives, each in ascending order."""
        return np.sort(self.logits[self.truth]).astype(float), np.sort(self.logits[~self.truth]).astype(float)


def cases_by_task(counts: Int[np.ndarray, "n tasks 2"], logits: Float[np.ndarray, "n tasks"]) -> Iterator[Cases]:
    """Yield the cases of each task, by repeating each image's logit for each of its negative and positive labels."""
    for start in range(0, logits.shape[1], _TASKS_AT_A_TIME):
        # Copying a few columns at once reads memory far faster than taking them one by one.
        parts = counts[..., 0], counts[..., 1], logits
        for negative, positive, values in zip(
            *(x[:, start : start + _TASKS_AT_A_TIME].T.copy() for x in parts), strict=True
        ):
            repeated = np.concatenate([values.repeat(negative), values.repeat(positive)])
            yield Cases(np.arange(len(repeated)) >= negative.sum(), repeated)


def pool_by_study(
    studies: Sequence[str], counts: Int[np.ndarray, "n tasks 2"], logits: Float[np.ndarray, "n tasks"]
) -> tuple[Int[np.ndarray, "studies tasks 2"], Float[np.ndarray, "studies tasks"]]:
    """Merge the images of each study. A study takes their largest logit, and is positive if any of them is."""
    order = np.argsort(studies, kind="stable")
    starts = np.unique(np.array(studies)[order], return_index=True)[1]
    counts = np.maximum.reduceat(counts[order], starts)
    counts[..., 0] *= counts[..., 1] == 0
    return counts, np.maximum.reduceat(logits[order], starts)


def tune_threshold(cases: Cases, criterion: str) -> float:
    """Return the decision threshold, as a logit, that maximises F1 or Youden's J.

    It lies midway between two cases, so that rounding cannot move either of them across it.
    """
    if not cases.can_rank:
        return 0.0
    positive, negative = cases.sorted_logits()
    # The best threshold lets in a positive as its last case. Of equally good ones, the highest is taken.
    cuts = np.unique(positive)[::-1]
    hits, false_alarms = _count_from(positive, cuts), _count_from(negative, cuts)
    f1, youden = 2 * hits / (hits + false_alarms + len(positive)), hits / len(positive) - false_alarms / len(negative)
    cut = cuts[np.argmax(f1 if criterion == "f1" else youden)]
    below = np.concatenate([x[: np.searchsorted(x, cut)][-1:] for x in (positive, negative)])
    return float(cut + (below.max() if len(below) else cut - 1)) / 2


def score_task(cases: Cases, threshold: float, resamples: int) -> dict[str, float]:
    """Compute every metric of one task. `threshold` is a logit, and `resamples` is the size of the bootstrap."""
    scores = dict.fromkeys(("auroc", "auroc_low", "auroc_high", *_AVERAGED), math.nan)
    positive, negative = cases.sorted_logits()
    hits, false_alarms = (int(_count_from(x, threshold)) for x in (positive, negative))
    if len(cases.truth) and np.isfinite(cases.logits).all():
        errors = np.concatenate([-positive, negative]).clip(max=_MAX_LOSS)
        scores["log_loss"] = float(np.log1p(np.exp(errors)).mean())
        scores["accuracy"] = (hits + len(negative) - false_alarms) / len(cases.truth)
    if cases.can_rank:
        scores["precision"], scores["recall"] = hits / max(hits + false_alarms, 1), hits / len(positive)
        scores["f1"] = 2 * hits / (hits + false_alarms + len(positive))
        scores["auroc"] = float(_share_below(negative, positive).mean())
        ranked_hits = _count_from(positive, positive)
        scores["auprc"] = float(np.mean(ranked_hits / (ranked_hits + _count_from(negative, positive))))
        scores["auroc_low"], scores["auroc_high"] = _auroc_interval(positive, negative, resamples)
    return scores | {"threshold": special.expit(float(threshold)), "positives": len(positive)}


def _count_from(ascending: Float[np.ndarray, " n"], cuts: Float[np.ndarray, "*k"] | float) -> Int[np.ndarray, "*k"]:
    """Count the values that are at or above each cut."""
    return len(ascending) - np.asarray(np.searchsorted(ascending, cuts))


def _share_below(ascending: Float[np.ndarray, " n"], cuts: Float[np.ndarray, " k"]) -> Float[np.ndarray, " k"]:
    """Return the share of the values that are below each cut. A tie counts as a half."""
    return (np.searchsorted(ascending, cuts, "left") + np.searchsorted(ascending, cuts, "right")) / (2 * len(ascending))


def _auroc_interval(
    positive: Float[np.ndarray, " p"], negative: Float[np.ndarray, " n"], resamples: int
) -> tuple[float, float]:
    """Return the 95% interval: by a percentile bootstrap that is stratified by class or, on a large set, DeLong's."""
    if min(len(positive), len(negative)) < 2:
        return math.nan, math.nan
    # Positive i beats the negatives before ends[0, i], and ties with those from there to ends[1, i].
    ends = np.array([np.searchsorted(negative, positive, side) for side in ("left", "right")])
    edges = np.unique(np.r_[0, ends.ravel(), len(negative)])
    if len(edges) > _MAX_BOOTSTRAP_STEPS:
        return _delong_interval(_share_below(negative, positive), _share_below(positive, negative))
    # All negatives between two edges count alike, as do positives with the same ends. So a resample need only say
    # how many it draws from each such group.
    rng, (groups, sizes) = np.random.default_rng(0), np.unique(ends, axis=1, return_counts=True)
    negatives = rng.multinomial(len(negative), np.diff(edges) / len(negative), resamples)
    positives = rng.multinomial(len(positive), sizes / len(positive), resamples)
    wins = np.pad(negatives.cumsum(1), ((0, 0), (1, 0)))[:, np.searchsorted(edges, groups)].sum(1) / 2
    low, high = np.quantile((positives * wins).sum(1) / (len(positive) * len(negative)), [0.025, 0.975])
    return float(low), float(high)


def _delong_interval(
    of_positives: Float[np.ndarray, " p"], of_negatives: Float[np.ndarray, " n"]
) -> tuple[float, float]:
    """Take each case's rank among the other class. The interval is symmetric in log-odds, so it stays within 0 to 1."""
    auroc, variance = of_positives.mean(), sum(x.var(ddof=1) / len(x) for x in (of_positives, of_negatives))
    reach = special.ndtri(0.975) * math.sqrt(variance) / (auroc * (1 - auroc))
    return special.expit(special.logit(auroc) - reach), special.expit(special.logit(auroc) + reach)


def macro_average(scores: Iterable[dict[str, float]]) -> dict[str, float]:
    """Average each metric over the tasks that have both positives and negatives."""
    defined = [task for task in scores if not math.isnan(task["auroc"])]
    return {name: float(np.mean([task[name] for task in defined])) if defined else math.nan for name in _AVERAGED}


def score_dense(votes: Int[np.ndarray, "n 2"], logits: Float[np.ndarray, " n"]) -> dict[str, float]:
    """Compare the predicted probability with the share of positive votes, and with the raters' majority."""
    from scipy import stats
    from sklearn import metrics

    shares, probabilities = votes[:, 1] / votes.sum(1), special.expit(logits.astype(float))
    scores = dict.fromkeys(("auroc_dense", "auprc_dense", "pearson", "spearman", "pearson:p", "spearman:p"), math.nan)
    if (cases := Cases(shares > 0.5, logits)).can_rank:
        scores["auroc_dense"] = metrics.roc_auc_score(*cases)
        scores["auprc_dense"] = metrics.average_precision_score(*cases)
    if np.ptp(shares) > 0 and np.ptp(probabilities) > 0:
        for name, correlate in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr)):
            scores[name], scores[f"{name}:p"] = correlate(probabilities, shares)
    return scores
