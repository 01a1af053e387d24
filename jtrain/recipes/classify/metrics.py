"""Scores of each task, by scikit-learn and SciPy. One that cannot be computed is NaN."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special, stats
from sklearn import metrics

_MEANS = ("auroc", "auprc", "log_loss", "f1", "precision", "recall", "accuracy")
_RESAMPLED_AT_A_TIME = 2_000_000


class Cases(NamedTuple):
    """One task's judgements, each with the model's logit."""

    truth: Bool[np.ndarray, " n"]
    logits: Float[np.ndarray, " n"]

    @classmethod
    def of(cls, counts: Int[np.ndarray, "n 2"], logits: Float[np.ndarray, " n"]) -> "Cases":
        """Make a case of each negative and each positive vote."""
        truth = np.repeat(np.tile([False, True], len(counts)), counts.ravel())
        return cls(truth, np.repeat(logits.astype(float), counts.sum(1)))

    @property
    def can_rank(self) -> bool:
        return 0 < self.truth.sum() < len(self.truth) and bool(np.isfinite(self.logits).all())


def cases_by_task(counts: Int[np.ndarray, "n tasks 2"], logits: Float[np.ndarray, "n tasks"]) -> list[Cases]:
    return [Cases.of(counts[:, task], logits[:, task]) for task in range(logits.shape[1])]


def by_study(
    studies: Sequence[str], counts: Int[np.ndarray, "n tasks 2"], logits: Float[np.ndarray, "n tasks"]
) -> tuple[Int[np.ndarray, "studies tasks 2"], Float[np.ndarray, "studies tasks"]]:
    """A study has its largest logit over its views, and is positive if any of them is."""
    order = np.argsort(studies, kind="stable")
    starts = np.unique(np.array(studies)[order], return_index=True)[1]
    counts = np.maximum.reduceat(counts[order], starts)
    counts[..., 0] *= counts[..., 1] == 0
    return counts, np.maximum.reduceat(logits[order], starts)


def tune_threshold(cases: Cases, criterion: str) -> float:
    """Return the logit from which to say yes. It lies between two cases, so that rounding cannot move one across."""
    if not cases.can_rank:
        return 0.0
    false_rate, recall, thresholds = (x[1:] for x in metrics.roc_curve(*cases, drop_intermediate=False))
    positives, negatives = cases.truth.sum(), (~cases.truth).sum()
    f1 = 2 * recall * positives / (recall * positives + false_rate * negatives + positives)
    best = np.argmax(f1 if criterion == "f1" else recall - false_rate)
    return float(np.append(thresholds, thresholds[-1] - 1)[best : best + 2].mean())


def score_task(cases: Cases, threshold: float, resamples: int) -> dict[str, float]:
    scores = dict.fromkeys(("auroc", "auroc_low", "auroc_high", *_MEANS), math.nan)
    truth, logits = cases
    if len(truth) and np.isfinite(logits).all():
        scores["log_loss"] = metrics.log_loss(truth, special.expit(logits), labels=[False, True])
        scores["accuracy"] = metrics.accuracy_score(truth, logits >= threshold)
    if cases.can_rank:
        decided = metrics.precision_recall_fscore_support(truth, logits >= threshold, average="binary", zero_division=0)
        scores |= dict(zip(("precision", "recall", "f1"), decided[:3], strict=True))
        scores |= {"auroc": metrics.roc_auc_score(*cases), "auprc": metrics.average_precision_score(*cases)}
        scores["auroc_low"], scores["auroc_high"] = _auroc_interval(cases, resamples)
    return scores | {"threshold": special.expit(float(threshold)), "positives": int(truth.sum())}


def _auroc_interval(cases: Cases, resamples: int) -> tuple[float, float]:
    """The 95% percentile interval. The two classes are resampled apart, so that no resample lacks one."""
    groups = cases.logits[cases.truth], cases.logits[~cases.truth]
    if min(map(len, groups)) < 2:
        return math.nan, math.nan

    def auroc(positive: Float[np.ndarray, "*k p"], negative: Float[np.ndarray, "*k n"], axis: int) -> np.ndarray:
        wins = stats.mannwhitneyu(positive, negative, axis=axis, method="asymptotic").statistic
        return wins / (positive.shape[axis] * negative.shape[axis])

    batch = max(_RESAMPLED_AT_A_TIME // len(cases.truth), 1)
    result = stats.bootstrap(groups, auroc, n_resamples=resamples, batch=batch, method="percentile", rng=0)
    return result.confidence_interval


def means(scores: Iterable[dict[str, float]]) -> dict[str, float]:
    """Average over the tasks that have both classes."""
    defined = [task for task in scores if not math.isnan(task["auroc"])]
    return {name: float(np.mean([task[name] for task in defined])) if defined else math.nan for name in _MEANS}


def score_dense(votes: Int[np.ndarray, "n 2"], logits: Float[np.ndarray, " n"]) -> dict[str, float]:
    """Compare the probability with the share of positive votes, and with their majority."""
    shares, probabilities = votes[:, 1] / votes.sum(1), special.expit(logits.astype(float))
    scores = dict.fromkeys(("auroc_dense", "auprc_dense", "pearson", "spearman", "pearson:p", "spearman:p"), math.nan)
    if (cases := Cases(shares > 0.5, logits)).can_rank:
        scores["auroc_dense"] = metrics.roc_auc_score(*cases)
        scores["auprc_dense"] = metrics.average_precision_score(*cases)
    if np.ptp(shares) > 0 and np.ptp(probabilities) > 0:
        for name, correlate in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr)):
            scores[name], scores[f"{name}:p"] = correlate(probabilities, shares)
    return scores
