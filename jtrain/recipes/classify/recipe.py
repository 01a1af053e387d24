"""The recipe `classify`: an image in, and a probability and a decision for each task out."""

import dataclasses
import functools
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from jtrain.contract.checks import variable_shapes
from jtrain.contract.dataset_recipe import DatasetRecipe
from jtrain.contract.recipe import TUNED, Assets, Batch, Directions, Infer, Member, Outputs, Row, Step
from jtrain.contract.terms import Term, Terms
from jtrain.data.formats import hub, images, records
from jtrain.data.source import Example
from jtrain.data.splits import Split
from jtrain.errors import InputError, list_some
from jtrain.nn.backbone_sizes import BATCH_NORM_BACKBONES
from jtrain.recipes.classify import evaluate, figures
from jtrain.recipes.classify.compat import torch_import
from jtrain.recipes.classify.config import DENSE_METRICS, IMAGENET_DEVIATION, IMAGENET_MEAN, ClassifyConfig, is_imported
from jtrain.recipes.classify.data.bit_depth import fit_bit_depth
from jtrain.recipes.classify.data.classes import ClassFolders, TfdsClasses
from jtrain.recipes.classify.data.dataset import LabelledImages, Tasks, refuse_respellings, task_key
from jtrain.recipes.classify.data.demo import DemoImages
from jtrain.recipes.classify.data.packed import PackedTable, as_records
from jtrain.recipes.classify.data.preprocess import choose_loader
from jtrain.recipes.classify.data.source import ImageSource
from jtrain.recipes.classify.data.table import ImageTable
from jtrain.recipes.classify.losses import balanced_weights, classification_loss, log_odds, mean_log_odds
from jtrain.recipes.classify.models.model import Classification, Classifier, build_backbone, layer_depths
from jtrain.recipes.classify.models.networks import Network, has_description, read_network
from jtrain.recipes.classify.predict import predict_images
from jtrain.reporting.pictures import Gallery, Picture
from jtrain.schema.types import as_json
from jtrain.storage.outputs import OutputFolder
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.weights import Variables, Weights, by_path, move_rows

logger = logging.getLogger(__name__)

_HIGHER_IS_BETTER = ("auroc", "auprc", "f1", "precision", "recall", "accuracy", *DENSE_METRICS)


class ClassifyRecipe(DatasetRecipe[ClassifyConfig, LabelledImages, ImageSource]):
    """An image backbone that is trained on findings, classes or raters' votes. See docs/classify.md.

    Its assets are `tasks` and, where they apply, the `bit_depth` of 16-bit images, the `class_weights`, and the
    `network` that pretrained weights have described.
    """

    schema = ClassifyConfig
    per_device = True
    metrics: ClassVar[Directions] = {**dict.fromkeys(_HIGHER_IS_BETTER, "max"), "log_loss": "min"}
    starts_from_backbones = True
    new_modules = ("head",)
    ensemble_keys = ("data.size", "data.crop", "data.bit_depth")
    ensemble_assets = ("tasks", "bit_depth")

    @classmethod
    def is_per_device(cls, settings: ClassifyConfig) -> bool:
        return not is_imported(settings.model.backbone)  # Flax's own BatchNorm and dropout need the whole batch.

    @functools.cached_property
    def network(self) -> Network:
        described = self.assets.get("network")
        return Network(**described) if described else Network.named(self.settings.model.backbone)

    @functools.cached_property
    def tasks(self) -> Tasks:
        """A saved run's tasks, or else those of the training data."""
        data = self.settings.data
        if self.saved_assets:
            return Tasks(**self.saved_assets["tasks"])
        if data.tasks and not data.train:  # `jtrain import` has no data, and may list more tasks than the demo has.
            return Tasks(list(data.tasks), exclusive=False)
        dataset = self.splits.dataset("train")
        if not data.tasks:
            refuse_respellings(dataset.tasks.names, dataset.origin)
        return dataset.tasks

    @property
    def image_rules(self) -> images.ImageRules:
        bits = self.settings.data.bit_depth
        if bits is None:
            bits = self.assets.get("bit_depth")
        return dataclasses.replace(self.run_rules.images, bits=bits or None)

    def read_dataset(self, name: str, path: str) -> LabelledImages:
        dataset = self._open_dataset(name, path)
        dataset.bad_rows = [*dataset.bad_rows, *dataset.multi_page_rows()]
        return dataset

    def _open_dataset(self, name: str, path: str) -> LabelledImages:
        data = self.settings.data
        tasks = None if name == "train" and not self.saved_assets else self.tasks
        # The depth is measured on the images that the scan finds intact, so the scan cannot depend on it.
        loader = choose_loader(self.settings, self.run_rules.images, training=name == "train")
        split = records.TfdsSplit(path, data.root) if path.startswith(records.PREFIX) else None
        if split is None and not os.path.isdir(path):
            return ImageTable(path, data, self._where(name), tasks, loader)
        if split is not None and "columns" in split.notes():
            return PackedTable(split, path, data, self._where(name), tasks, loader)
        if data.votes:
            raise InputError(f"data.votes names a column, but {path} is not a CSV file or the pack of one.")
        known = tasks.names if tasks else data.tasks
        return ClassFolders(path, known, loader) if split is None else TfdsClasses(split, path, known, loader)

    def _where(self, name: str) -> str | None:
        data = self.settings.data
        return {"train": data.train_where, "test": data.test_where}.get(name, data.valid_where)

    def demo_dataset(self, name: str) -> DemoImages:
        data = self.settings.data
        return DemoImages(name, data.demo_examples, self.tasks.names if self.saved_assets else data.tasks, data.votes)

    def make_source(self, split: Split[LabelledImages]) -> ImageSource:
        if split.dataset.tasks.exclusive != self.tasks.exclusive:
            raise InputError(f"One of {split.dataset.origin} and the model has classes, and the other has findings.")
        return ImageSource(split, self.settings, self.image_rules)

    def validation_data(self) -> dict[str, ImageSource]:
        sources = super().validation_data()
        if self.settings.data.has_dense_set:
            sources["dense"] = self.make_source(self.splits.usable("dense"))
        return sources

    def build_model(self) -> Classifier:
        three_class = self.settings.loss.uncertain == "three_class"
        if three_class and self.tasks.exclusive:
            raise InputError("loss.uncertain=three_class is for findings, and this data has classes.")
        return Classifier(
            build_backbone(self.network, self.settings), len(self.tasks.names) * (3 if three_class else 1)
        )

    def init(self, key: PRNGKeyArray) -> Variables:
        images = jnp.zeros((1, self._side, self._side, 3))
        variables = self.model.init(key, images, jnp.ones(1, bool), training=False)
        return {**variables, TUNED: {"thresholds": jnp.zeros(len(self.tasks.names))}}

    def classify(
        self, variables: Variables, batch: Batch, key: PRNGKeyArray | None = None
    ) -> tuple[Classification, Variables]:
        """Normalise the images and run the model, as in training if there is a `key`. Also return its statistics."""
        data = self.settings.data
        mean = self.network.mean if data.mean == IMAGENET_MEAN else data.mean
        deviation = self.network.deviation if data.deviation == IMAGENET_DEVIATION else data.deviation
        pixels = (batch["image"].astype(jnp.float32) / 255 - jnp.array(mean)) / jnp.array(deviation)
        rngs = {} if key is None else {"dropout": key}
        mutable = sorted(variables.keys() - {"params", TUNED})
        return self.model.apply(variables, pixels, batch["mask"], training=bool(rngs), rngs=rngs, mutable=mutable)

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        settings = self.settings.loss
        is_training = step.training and not self.settings.model.frozen_batch_norm
        outputs, statistics = self.classify(variables, batch, step.key if is_training else None)
        weights = jnp.where(batch["mask"], batch["weight"], 0)
        # Validation has the plain loss, so that runs with other smoothing or weights can be compared.
        options = (settings.label_smoothing, self.assets.get("class_weights", 1.0)) if step.training else ()

        def loss_on(labels: Array, weights: Array) -> Term:
            return classification_loss(
                outputs.logits, labels, weights, self.tasks.exclusive, settings.uncertain, *options
            )

        if "share" not in batch:
            return {"loss": loss_on(batch["labels"], weights)}, statistics
        own = loss_on(batch["labels"], weights * (1 - batch["share"]))
        other = loss_on(batch["other_labels"], weights * batch["share"])
        return {"loss": Term(own.total + other.total, own.count + other.count)}, statistics

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        return self.infer_ensemble([Member(self, variables)], batch)

    def infer_ensemble(self, members: Sequence[Member["ClassifyRecipe"]], batch: Batch) -> dict[str, Array]:
        logits, features, maps = [], [], []
        for recipe, variables in members:
            outputs, _ = recipe.classify(variables, batch)
            logits.append(log_odds(outputs.logits, self.tasks.exclusive, recipe.settings.loss.uncertain))
            features.append(outputs.features)
            if outputs.maps is not None:
                # The map of a class shows its own logit. Subtracting the other classes' would only blur it.
                maps.append(log_odds(outputs.maps, False, recipe.settings.loss.uncertain))
        results = {"logits": mean_log_odds(logits)}
        if self.settings.predict.embeddings:
            results["embedding"] = jnp.concatenate(features, -1)
        if self.settings.predict.maps:
            if len(maps) < len(members):
                raise InputError("--maps needs a backbone that gives feature maps. A ViT gives one vector.")
            results["maps"] = jnp.mean(jnp.stack([jax.image.resize(x, maps[0].shape, "linear") for x in maps]), 0)
        return results

    def tune_ensemble(self, tuned: Sequence[Example]) -> Example:
        return {"thresholds": np.asarray(mean_log_odds([jnp.asarray(own["thresholds"]) for own in tuned]))}

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        maps = OutputFolder(self.settings.predict.output, self.folder) if self.settings.predict.maps else None
        return predict_images(inputs, infer, self.settings, self.tasks, self.image_rules, maps)

    def prediction_examples(self) -> Iterable[Example]:
        return [{"image": np.zeros((self._side, self._side, 3), np.uint8)}]

    @property
    def _side(self) -> int:
        return self.settings.data.crop or self.settings.data.size

    def fit_assets(self, inherited: Assets) -> Assets:
        data = self.settings.data
        assets: Assets = {"tasks": self.tasks._asdict()}
        if data.bit_depth is None:
            measured = fit_bit_depth(self.splits.usable("train"), data.cache_gb) if data.train else None
            bits = measured or inherited.get("bit_depth")
            if bits:
                assets["bit_depth"] = bits
        if network := self._described_network(inherited):
            assets["network"] = as_json(network._asdict())
        if self.settings.loss.class_weights is not None:
            assets["class_weights"] = self._class_weights()
        return assets

    def _described_network(self, inherited: Assets) -> Network | None:
        """Return the network as a new run's start describes it. None leaves it to `model.backbone`."""
        backbone = self.settings.model.backbone
        if is_imported(backbone):
            return None
        if "network" in inherited:
            return Network(**inherited["network"]) if backbone in ("auto", inherited["network"]["name"]) else None
        if backbone in BATCH_NORM_BACKBONES:
            return None
        source = self.settings.init_from or self._pretrained_source
        if source and not inherited and has_description(source):
            return read_network(source)
        if backbone != "auto":
            return None
        if source:
            raise InputError(f"model.backbone is auto, but {source} does not describe its network. Name that there.")
        logger.info("No pretrained weights apply, so the backbone is a new resnet18.")
        return Network.named("resnet18")

    def _class_weights(self) -> list[float]:
        given, names = self.settings.loss.class_weights, self.tasks.names
        if not isinstance(given, tuple):
            train = self.splits.train
            return balanced_weights(train.dataset.counts(train.rows).sum(0), self.tasks.exclusive)
        if len(given) != len(names):
            raise InputError(f"loss.class_weights needs {len(names)} numbers, for {list_some(names)} in that order.")
        return list(given)

    def score(self, source: ImageSource, outputs: Outputs) -> dict[str, float]:
        return evaluate.score(source, outputs)

    def results(self, source: ImageSource, outputs: Outputs) -> Iterator[Row]:
        return evaluate.results(source, outputs)

    def tune(self, source: ImageSource, outputs: Outputs) -> Example:
        return evaluate.tune_thresholds(source, outputs)

    def figures(self, source: ImageSource, outputs: Outputs) -> list[Gallery]:
        return evaluate.draw_curves(source, outputs)

    def picture(self, example: Example) -> Picture:
        return figures.draw_example(example, self.tasks.names)

    def sample_input(self, folder: RunFolder) -> str:
        # Run folders get shared, so a user's image file, which may be a patient's, is named and not copied.
        # An image in a pack has no file to name, so a demo image stands in for it.
        dataset, row = self.splits.train.dataset, self.splits.train.rows[0]
        if os.path.isfile(dataset.names[row]):
            return dataset.names[row]
        demo = DemoImages("train", 1, (), None) if self.settings.data.train else dataset
        return folder.write("sample.png", images.encode_png(demo.image(0)))

    def pretrained(self) -> str | None:
        source = self._pretrained_source
        return hub.model_weights(source) if source and os.path.isdir(os.path.expanduser(source)) else source

    @property
    def _pretrained_source(self) -> str | None:
        return self.settings.model.pretrained if self.settings.data.train else None  # The demo needs no download.

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        """Move each task's outputs and threshold to its new position. A new task keeps its fresh ones."""
        old, new = assets.get("tasks", {}).get("names"), self.tasks.names
        if old and (added := [name for name in new if task_key(name) not in map(task_key, old)]):
            logger.warning("These tasks are new, so their outputs start fresh: %s", list_some(added))

        def output_names(tasks: list[str], array: np.ndarray) -> list[str]:
            # Exact names match first, as in `find_name`. Heads with other numbers of outputs per task do not match.
            keys = [name if name in old and name in new else f"like {task_key(name)}" for name in tasks]
            count = array.shape[-1] // len(tasks)
            return [f"{key} {output}/{count}" for key in keys for output in range(count)]

        if not old:
            return weights
        for path in ("params/head/kernel", "params/head/bias", f"{TUNED}/thresholds"):
            names = output_names(old, weights[path]), output_names(new, fresh[path])
            weights = move_rows(weights, fresh, {path: -1}, *names, first=0)
        return weights

    def frozen(self, paths: Collection[str]) -> set[str]:
        return torch_import.frozen_paths(self.settings.model.fine_tune, paths)

    def layer_depths(self, paths: Collection[str]) -> Mapping[str, int]:
        return layer_depths(paths)

    def import_weights(self, tensors: Weights) -> Weights:
        weights = torch_import.convert_state_dict(tensors, by_path(variable_shapes(self)), self.network)
        return weights | {f"{TUNED}/thresholds": np.zeros(len(self.tasks.names), np.float32)}

    def records(self) -> dict[str, Iterable[records.Record]]:
        # Held-out images stay in `train`. Training on the pack holds out the same ones.
        data = self.settings.data
        wanted = {"train": True, "valid": data.valid or not data.train, "dense": data.has_dense_set, "test": data.test}
        return {name: as_records(self.splits.usable(name), data, self._where(name)) for name in wanted if wanted[name]}


RECIPE = ClassifyRecipe
