import csv
import math

import numpy as np
import pytest
from scipy import special
from sklearn import metrics as reference

from jtrain.recipes.classify import metrics
from jtrain.recipes.classify.metrics import Cases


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


def test_the_interval_is_close_to_delongs():
    truth, logits = sample = cases(0, 600)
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
