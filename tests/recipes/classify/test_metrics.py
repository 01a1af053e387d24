import csv
import math

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as reference

from jtrain.recipes.classify import metrics
from jtrain.recipes.classify.metrics import Cases

DECISIONS = "f1", "precision", "recall", "accuracy"


def cases(seed, count=60):
    rng = np.random.default_rng(seed)
    truth = rng.random(count) < 0.3
    return Cases(truth, (truth + rng.normal(size=count)).round(1))


@pytest.mark.parametrize("seed", range(4))
def test_the_threshold_is_the_best_of_all(seed):
    truth, logits = cases(seed)
    judges = {"f1": reference.f1_score, "youden": reference.balanced_accuracy_score}
    for criterion, judge in judges.items():
        threshold = metrics.tune_threshold(cases(seed), criterion)
        assert judge(truth, logits >= threshold) == pytest.approx(
            max(judge(truth, logits >= cut) for cut in set(logits))
        )
        assert np.abs(logits - threshold).min() > 0.04


@pytest.mark.parametrize("seed", range(4))
def test_every_metric_is_scikit_learns_ties_included(seed):
    truth, logits = cases(seed)
    logits[:3] = 50, -50, 0.2
    expected = {
        "auroc": reference.roc_auc_score(truth, logits),
        "auprc": reference.average_precision_score(truth, logits),
        "log_loss": reference.log_loss(truth, special.expit(logits)),
    } | {name: getattr(reference, f"{name}_score")(truth, logits >= 0.2) for name in DECISIONS}
    scores = metrics.score_task(Cases(truth, logits), 0.2, 10)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_the_interval_of_a_small_set_is_scipys_bootstrap():
    truth, logits = cases(0, 40)

    def auroc(positive, negative, axis):
        return (np.sign(positive[..., None] - negative[..., None, :]) / 2 + 0.5).mean((-1, -2))

    groups = logits[truth], logits[~truth]
    expected = stats.bootstrap(groups, auroc, n_resamples=20_000, method="percentile", rng=0).confidence_interval
    scores = metrics.score_task(Cases(truth, logits), 0, 20_000)
    assert (scores["auroc_low"], scores["auroc_high"]) == pytest.approx(tuple(expected), abs=0.008)


@pytest.mark.parametrize("jitter", [0, 0.1], ids=["by bootstrap", "by log-odds"])
def test_the_interval_is_close_to_delongs(jitter):
    truth, logits = cases(0, 600)
    truth, logits = sample = Cases(truth, logits + jitter * np.random.default_rng(0).normal(size=600))
    wins = np.sign(logits[truth, None] - logits[~truth]) / 2 + 0.5
    reach = 1.96 * math.sqrt(wins.mean(1).var() / truth.sum() + wins.mean(0).var() / (~truth).sum())
    scores = metrics.score_task(sample, 0, 1000)
    assert [scores["auroc_low"], scores["auroc"], scores["auroc_high"]] == pytest.approx(
        wins.mean() + reach * np.array([-1, 0, 1]), abs=0.005
    )


@pytest.mark.parametrize("logits", [[0.0, 1.0], []])
def test_a_task_with_one_class_is_undefined_and_leaves_the_mean_alone(logits):
    lone = Cases(np.zeros(len(logits), bool), np.array(logits))
    undefined, defined = (
        metrics.score_task(lone, metrics.tune_threshold(lone, "f1"), 20),
        metrics.score_task(cases(0), 0, 20),
    )
    assert math.isnan(undefined["auroc"]) and math.isnan(undefined["f1"])
    assert metrics.macro_average([undefined, defined]) == metrics.macro_average([defined])
    assert math.isnan(metrics.macro_average([undefined])["auroc"])


def test_a_study_takes_its_largest_logit_and_each_vote_is_a_case():
    counts = np.array([[[1, 0]], [[0, 0]], [[0, 1]], [[1, 0]]])
    counts, logits = metrics.pool_by_study(["b", "a", "b", "c"], counts, np.array([[3.0], [1], [-2], [5]]))
    assert (counts[:, 0].tolist(), logits[:, 0].tolist()) == ([[0, 0], [0, 1], [1, 0]], [1, 3, 5])
    ((truth, logits),) = metrics.cases_by_task(np.array([[[2, 1]], [[0, 0]], [[0, 1]]]), np.array([[7], [8], [9]]))
    assert (truth.tolist(), logits.tolist()) == ([False, False, True, True], [7, 7, 7, 9])


def test_the_scores_of_a_leaderboard_model_on_chexperts_test_labels(real_data):
    def column(name, task):
        rows = csv.DictReader((real_data / "classify/chexpert_test" / f"{name}.csv").read_text().splitlines())
        return np.array([float(row[task]) for row in sorted(rows, key=lambda row: row["Study"])])

    expected = {"Atelectasis": 0.891281, "Cardiomegaly": 0.940568, "Consolidation": 0.899627, "Edema": 0.921862}
    for task, auroc in (expected | {"Pleural Effusion": 0.967973}).items():
        logits = special.logit(column("hieupham_predictions", task))
        assert metrics.score_task(Cases(column("groundtruth", task) == 1, logits), 0, 20)["auroc"] == pytest.approx(
            auroc, abs=1e-6
        )
    positive = sum(column(f"bc{rater}_gt", task) for rater in (1, 2, 3, 5, 7))
    dense = metrics.score_dense(np.column_stack([5 - positive, positive]), logits)
    assert [dense[name] for name in ("pearson", "spearman", "auprc_dense")] == pytest.approx(
        [0.820893, 0.817227, 0.899391], abs=1e-6
    )
