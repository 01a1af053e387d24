"""Per-task metrics, computed by scikit-learn and SciPy. A metric that is undefined for the data is NaN."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

_AVERAGED = ("auroc", "auprc", "log_loss", "f1", "precision", "recall", "accuracy")
_BOOTSTRAP_BATCH_VALUES = 2_000_000


class Cases(NamedTuple):
    """The binary labels of one task, each with the model's logit. Every rater's vote is a case of its own."""

    truth: Bool[np.ndarray, " n"]
    logits: Float[np.ndarray, " n"]

    @property
    def can_rank(self) -> bool:
        """Whether ranking metrics are defined: both classes occur, and every logit is finite."""
        return 0 < self.truth.sum() < len(self.truth) and bool(np.isfinite(self.logits).all())


def cases_by_task(counts: Int[np.ndarray, "n tasks 2"], logits: Float[np.ndarray, "n tasks"]) -> list[Cases]:
    """Return the cases of each task, by repeating each image's logit for each of its negative and positive labels."""
    truth = np.tile([False, True], len(counts))
    by_task = zip(counts.swapaxes(0, 1), logits.T.astype(float), strict=True)
    return [Cases(truth.repeat(pairs.ravel()), values.repeat(pairs.sum(1))) for pairs, values in by_task]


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
    from sklearn import metrics

    if not cases.can_rank:
        return 0.0
    fpr, recall, thresholds = (x[1:] for x in metrics.roc_curve(*cases, drop_intermediate=False))
    positives, negatives = cases.truth.sum(), (~cases.truth).sum()
    f1 = 2 * recall * positives / (recall * positives + fpr * negatives + positives)
    best = np.argmax(f1 if criterion == "f1" else recall - fpr)
    return float(np.append(thresholds, thresholds[-1] - 1)[best : best + 2].mean())


def score_task(cases: Cases, threshold: float, resamples: int) -> dict[str, float]:
    """Compute every metric of one task. `threshold` is a logit, and `resamples` is the size of the bootstrap."""
    from sklearn import metrics

    scores = dict.fromkeys(("auroc", "auroc_low", "auroc_high", *_AVERAGED), math.nan)
    truth, logits = cases
    if len(truth) and np.isfinite(logits).all():
        scores["log_loss"] = metrics.log_loss(truth, special.expit(logits), labels=[False, True])
        scores["accuracy"] = metrics.accuracy_score(truth, logits >= threshold)
    if cases.can_rank:
        found = metrics.precision_recall_fscore_support(truth, logits >= threshold, average="binary", zero_division=0)
        scores["precision"], scores["recall"], scores["f1"], _ = found
        scores["auroc"], scores["auprc"] = metrics.roc_auc_score(*cases), metrics.average_precision_score(*cases)
        scores["auroc_low"], scores["auroc_high"] = _auroc_interval(cases, resamples)
    return scores | {"threshold": special.expit(float(threshold)), "positives": int(truth.sum())}


def _auroc_interval(cases: Cases, resamples: int) -> tuple[float, float]:
    """Return the 95% percentile bootstrap interval. It is stratified by class, so that every resample has both."""
    from scipy import stats

    groups = cases.logits[cases.truth], cases.logits[~cases.truth]
    if min(map(len, groups)) < 2:
        return math.nan, math.nan

    def auroc(positive: Float[np.ndarray, "*k p"], negative: Float[np.ndarray, "*k n"], axis: int) -> np.ndarray:
        wins = stats.mannwhitneyu(positive, negative, axis=axis, method="asymptotic").statistic
        return wins / (positive.shape[axis] * negative.shape[axis])

    batch = max(_BOOTSTRAP_BATCH_VALUES // len(cases.truth), 1)
    result = stats.bootstrap(groups, auroc, n_resamples=resamples, batch=batch, method="percentile", rng=0)
    return result.confidence_interval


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
