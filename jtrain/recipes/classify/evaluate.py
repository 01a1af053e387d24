"""From the model's outputs on a split to its thresholds, metrics, per-image results and curves."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Float, Int

from jtrain.contract.recipe import Outputs, Row
from jtrain.data.source import Example
from jtrain.recipes.classify import figures, metrics
from jtrain.recipes.classify.data.source import ImageSource
from jtrain.recipes.classify.predict import describe
from jtrain.reporting.pictures import Gallery

_MAX_TASKS_DRAWN = 20


def tune_thresholds(source: ImageSource, outputs: Outputs) -> Example:
    """Choose each task's decision threshold, as a logit."""
    cases = metrics.cases_by_task(*_counts_and_logits(source, outputs))
    thresholds = [metrics.tune_threshold(task, source.config.metrics.threshold) for task in cases]
    return {"thresholds": np.array(thresholds, np.float32)}


def score(source: ImageSource, outputs: Outputs) -> dict[str, float]:
    """Return the means over `metrics.tasks`, and each task's own metrics as `METRIC:TASK`."""
    data, tasks = source.config.data, source.dataset.tasks
    counts, logits = _counts_and_logits(source, outputs)
    if source.split.name == "dense":
        return metrics.score_dense(counts[:, 0], logits[:, 0])
    by_task = _score_tasks(source, outputs, metrics.cases_by_task(counts, logits))
    scores = metrics.macro_average(by_task[task] for task in source.averaged_tasks)
    if tasks.exclusive:
        scores["accuracy"] = np.mean(logits.argmax(1) == counts[..., 1].argmax(1))
    if data.votes and (source.split.name == "test" or not data.has_dense_set):
        scores |= metrics.score_dense(counts[:, 0], logits[:, 0])
    if len(counts) < len(outputs):
        scores["count:studies"] = len(counts)
    for name, task in zip(tasks.names, by_task, strict=True):
        scores |= {f"{metric}:{name}": value for metric, value in task.items()}
    return scores


def results(source: ImageSource, outputs: Outputs) -> Iterator[Row]:
    """Yield each image's labels and predictions."""
    dataset = source.dataset
    for index, output in outputs.items():
        labels = dict(zip(dataset.tasks.names, dataset.labels[row := source.rows[index]].tolist(), strict=True))
        yield {"input": dataset.names[row], "labels": labels} | describe(output, dataset.tasks)


def draw_curves(source: ImageSource, outputs: Outputs) -> list[Gallery]:
    """Draw the ROC, precision-recall and calibration curves of the first tasks."""
    if source.split.name == "dense":
        return []
    cases = list(itertools.islice(metrics.cases_by_task(*_counts_and_logits(source, outputs)), _MAX_TASKS_DRAWN))
    scores = _score_tasks(source, outputs, cases)
    return [Gallery("Tasks", list(map(figures.draw_task, source.dataset.tasks.names, cases, scores)))]


def _counts_and_logits(
    source: ImageSource, outputs: Outputs
) -> tuple[Int[np.ndarray, "n tasks 2"], Float[np.ndarray, "n tasks"]]:
    """Return label counts and logits: by study for findings that have studies, and otherwise by image."""
    dataset, rows = source.dataset, source.rows[list(outputs)]
    counts, logits = dataset.counts(rows), np.stack([output["logits"] for output in outputs.values()])
    if dataset.studies and dataset.votes is None and not dataset.tasks.exclusive:
        return metrics.pool_by_study([dataset.studies[row] for row in rows], counts, logits)
    return counts, logits


def _score_tasks(source: ImageSource, outputs: Outputs, cases: Iterable[metrics.Cases]) -> list[dict[str, float]]:
    thresholds = next(iter(outputs.values()))["thresholds"]  # Every output holds the same tuned values.
    return [metrics.score_task(x, thresholds[task], source.config.metrics.resamples) for task, x in enumerate(cases)]
