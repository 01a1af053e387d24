"""Image classification: an image in, a probability and a decision for each task out."""

import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.recipe import TUNED, Assets, Batch, Infer, Recipe, Step, Variables, Weights
from jtrain.core.terms import Terms
from jtrain.core.weights import by_path, variable_shapes
from jtrain.data.images import encode_png
from jtrain.data.source import Example, Source
from jtrain.errors import InputError
from jtrain.nn.backbones import build_backbone
from jtrain.recipes.classify import figures, metrics, prediction, pytorch
from jtrain.recipes.classify.data import Framing, ImageSource
from jtrain.recipes.classify.defaults import DEFAULTS, DENSE_METRICS, check_config
from jtrain.recipes.classify.labelled import Tasks, task_key
from jtrain.recipes.classify.metrics import Cases
from jtrain.recipes.classify.model import Classifier, classification_loss, log_odds
from jtrain.recipes.classify.sets import ImageSets, has_dense_set
from jtrain.runs.folder import RunFolder
from jtrain.runs.outputs import Outputs
from jtrain.runs.pictures import Gallery, Picture

logger = logging.getLogger(__name__)

_MOST_TASKS_DRAWN = 20
_HIGHER_IS_BETTER = ("auroc", "auprc", "f1", "precision", "recall", "accuracy", *DENSE_METRICS)


class ClassifyRecipe(Recipe):
    defaults = DEFAULTS
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {
        **dict.fromkeys(_HIGHER_IS_BETTER, "max"),
        "log_loss": "min",
    }
    fixed_keys = ("data.tasks", "data.votes", "data.mean", "data.deviation", "metrics.threshold")
    validation_path_keys = ("data.dense",)
    starts_from_backbones = True

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        super().__init__(config, assets, inherited)
        check_config(config)
        self._sets = ImageSets(config, Tasks(**assets["tasks"]) if assets else None)
        self._framing = Framing.of(config)

    def fit_assets(self, inherited: Assets) -> Assets:
        return {"tasks": dataclasses.asdict(self._sets.tasks)}

    @functools.cached_property
    def tasks(self) -> Tasks:
        return Tasks(**self.assets["tasks"])

    @functools.cached_property
    def _chosen(self) -> list[int]:
        """The tasks that the means are over."""
        wanted = self.config.metrics.tasks
        if self.config.data.tasks:  # A subset of a config's tasks narrows its means too.
            wanted = [name for name in wanted if task_key(name) in map(task_key, self.tasks.names)]
        if wanted != self.config.metrics.tasks:
            logger.warning(
                "metrics.tasks is not within data.tasks, so the means are over %s.", ", ".join(wanted) or "all"
            )
        return self.tasks.find(wanted or self.tasks.names, "For metrics.tasks, the model")

    def training_data(self) -> ImageSource:
        source = ImageSource("train", self._sets.training(), self._framing)
        totals = dict(zip(self.tasks.names, source.counts().sum(0), strict=True))
        logger.info("Positives in training: %s.", ", ".join(f"{name} {both[1]:,}" for name, both in totals.items()))
        if lacking := [name for name, both in totals.items() if not both.all()]:
            logger.warning("These lack positives or negatives in training (-1 is uncertain): %s.", ", ".join(lacking))
        if len(set(map(task_key, totals))) < len(totals):
            logger.warning("Some of these classes differ only in case or spacing. They are kept apart.")
        return source

    def validation_data(self) -> dict[str, Source]:
        sources = {name: ImageSource(name, rows, self._framing) for name, rows in self._sets.validation().items()}
        if "valid" in sources:
            totals = sources["valid"].counts().sum(0)
            if lacking := [self.tasks.names[task] for task in self._chosen if not totals[task].all()]:
                logger.warning(
                    "These have only one class in validation, so their scores are undefined and are left out of "
                    "the means: %s.",
                    ", ".join(lacking),
                )
        return dict(sources)

    def build_model(self) -> Classifier:
        keys, three_class = self.config.model, self.config.loss.uncertain == "three_class"
        if three_class and self.tasks.exclusive:
            raise InputError("loss.uncertain=three_class is for findings, and this data has classes.")
        backbone = build_backbone(keys.backbone, keys.width, self.dtype, self.config.remat)
        return Classifier(backbone, len(self.tasks.names) * (3 if three_class else 1))

    def init(self, key: PRNGKeyArray) -> Variables:
        variables = self.model.init(key, jnp.zeros((1, 32, 32, 3)), jnp.ones(1, bool), training=False)
        return {**variables, TUNED: {"thresholds": jnp.zeros(len(self.tasks.names))}}

    def pretrained(self) -> str | None:
        return self.config.model.pretrained if self.config.data.train else None  # A demo needs no download.

    def frozen(self, paths: Collection[str]) -> set[str]:
        return pytorch.left_out_of(self.config.model.fine_tune, paths)

    def _apply(self, variables: Variables, batch: Batch, training: bool) -> Any:
        data = self.config.data
        images = (batch["image"].astype(jnp.float32) / 255 - jnp.array(data.mean)) / jnp.array(data.deviation)
        return self.model.apply(variables, images, batch["mask"], training=training, mutable=["batch_stats"])

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        (logits, _), changed = self._apply(variables, batch, step.training and not self.config.model.frozen_batch_norm)
        weights, policy = jnp.where(batch["mask"], batch["weight"], 0), self.config.loss.uncertain
        return {"loss": classification_loss(logits, batch["labels"], weights, self.tasks.exclusive, policy)}, dict(
            changed
        )

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        (logits, maps), _ = self._apply(variables, batch, training=False)
        policy = self.config.loss.uncertain
        # A class's map is its own logit's, which the others would only blur.
        asked = {"maps": log_odds(maps, False, policy)} if self.config.predict.maps else {}
        return {"logits": log_odds(logits, self.tasks.exclusive, policy)} | asked

    def _judged(
        self, source: Source, outputs: Mapping[int, Example]
    ) -> tuple[np.ndarray, Float[np.ndarray, "n tasks"]]:
        """Return the counts of judgements and the logits: of each study where there are studies, else of each image."""
        images, indices = cast(ImageSource, source), list(outputs)
        counts, logits = images.counts()[indices], np.stack([output["logits"] for output in outputs.values()])
        if (studies := images.images.studies) is None or self.config.data.votes or self.tasks.exclusive:
            return counts, logits
        return metrics.by_study([studies[row] for row in images.rows[indices]], counts, logits)

    def _score_tasks(self, cases: Iterable[Cases], outputs: Mapping[int, Example]) -> list[dict[str, float]]:
        pairs = zip(cases, next(iter(outputs.values()))["thresholds"], strict=False)
        return [metrics.score_task(task, threshold, self.config.metrics.resamples) for task, threshold in pairs]

    def tune(self, source: Source, outputs: Mapping[int, Example]) -> Example:
        cases = metrics.cases_by_task(*self._judged(source, outputs))
        thresholds = [metrics.tune_threshold(task, self.config.metrics.threshold) for task in cases]
        return {"thresholds": np.array(thresholds, np.float32)}

    def score(self, source: Source, outputs: Mapping[int, Example]) -> dict[str, float]:
        counts, logits = self._judged(source, outputs)
        if cast(ImageSource, source).name == "dense":
            return metrics.score_dense(counts[:, 0], logits[:, 0])
        by_task = self._score_tasks(metrics.cases_by_task(counts, logits), outputs)
        scores = metrics.means(by_task[task] for task in self._chosen)
        if self.tasks.exclusive:
            scores["accuracy"] = np.mean(logits.argmax(1) == counts[..., 1].argmax(1))
        if self.config.data.votes and not has_dense_set(self.config.data):
            scores |= metrics.score_dense(counts[:, 0], logits[:, 0])
        if len(counts) < len(outputs):
            scores["count:studies"] = len(counts)
        for name, task in zip(self.tasks.names, by_task, strict=True):
            scores |= {f"{metric}:{name}": value for metric, value in task.items()}
        return scores

    def results(self, source: Source, outputs: Mapping[int, Example]) -> Iterator[dict[str, Any]]:
        images = cast(ImageSource, source)
        for index, output in outputs.items():
            labels = dict(zip(self.tasks.names, images.labels[index].tolist(), strict=True))
            about = {"input": images.images.names[images.rows[index]], "labels": labels}
            yield about | prediction.describe(output, self.tasks)

    def figures(self, source: Source, outputs: Mapping[int, Example]) -> list[Gallery]:
        if cast(ImageSource, source).name == "dense":
            return []
        cases = metrics.cases_by_task(*self._judged(source, outputs))[:_MOST_TASKS_DRAWN]
        return [
            Gallery("Tasks", list(map(figures.draw_task, self.tasks.names, cases, self._score_tasks(cases, outputs))))
        ]

    def picture(self, example: Example) -> Picture:
        return figures.draw_example(example, self.tasks.names)

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        maps = Outputs(self.config.predict.output, self.folder) if self.config.predict.maps else None
        return prediction.predict_images(inputs, infer, self._framing, self.tasks, maps)

    def sample_input(self, folder: RunFolder) -> str:
        # A run folder gets passed around, so a user's image, perhaps a patient's, is named and not copied into it.
        selection = self._sets.training()
        if os.path.isfile(name := selection.images.names[selection.rows[0]]):
            return name
        return folder.write("sample.png", encode_png(selection.images.image(selection.rows[0])))

    def import_weights(self, tensors: Weights) -> Weights:
        converted = pytorch.convert(tensors, by_path(variable_shapes(self)), self.config.model.backbone)
        return converted | {f"{TUNED}/thresholds": np.zeros(len(self.tasks.names), np.float32)}

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        """Move each task's outputs to its new place. A new task starts fresh."""
        old = {task_key(name): task for task, name in enumerate(assets.get("tasks", {}).get("names", []))}
        moves = {task: old[task_key(name)] for task, name in enumerate(self.tasks.names) if task_key(name) in old}
        adapted = dict(weights)
        for path in {"params/head/kernel", "params/head/bias"} & weights.keys() if old else ():
            given = adapted.pop(path).reshape(*weights[path].shape[:-1], len(old), -1)
            outputs = fresh[path].reshape(*fresh[path].shape[:-1], len(self.tasks.names), -1).copy()
            if moves and given[..., 0, :].shape == outputs[..., 0, :].shape:
                outputs[..., list(moves), :] = given[..., list(moves.values()), :]
                adapted[path] = outputs.reshape(fresh[path].shape)
        return adapted


RECIPE = ClassifyRecipe
