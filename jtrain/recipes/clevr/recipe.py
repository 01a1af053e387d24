"""The CLEVR recipe: an image and a question go in, and an answer or a mask comes out."""

import dataclasses
import functools
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray

from jtrain.contract.dataset_recipe import DatasetRecipe
from jtrain.contract.recipe import (
    Assets,
    Batch,
    Directions,
    Infer,
    Member,
    Outputs,
    Part,
    Row,
    Step,
    Variables,
    Weights,
)
from jtrain.contract.terms import Terms
from jtrain.data.formats.images import encode_png
from jtrain.data.formats.word_vectors import read_word_vectors
from jtrain.data.source import Example
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.nn.decoding.ensembles import mean_logits
from jtrain.recipes.clevr import evaluate, figures, losses, predict, programs, warm_start
from jtrain.recipes.clevr.compat import torch_import
from jtrain.recipes.clevr.config import ClevrConfig
from jtrain.recipes.clevr.data import demo, images, paths, questions
from jtrain.recipes.clevr.data.dataset import QuestionDataset
from jtrain.recipes.clevr.data.features import FeatureExtractor, Preprocessor
from jtrain.recipes.clevr.data.source import QuestionSource, QuestionSplit, build_source
from jtrain.recipes.clevr.data.synthetic import scene_features
from jtrain.recipes.clevr.data.tokens import Vocabularies, find_vocabularies
from jtrain.recipes.clevr.models.model import ClevrModel, build_model
from jtrain.reporting.pictures import Gallery, Picture
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.weights import by_path

logger = logging.getLogger(__name__)


class ClevrRecipe(DatasetRecipe[ClevrConfig, QuestionDataset, QuestionSource]):
    """Trains a program generator, an execution engine, both together, or a baseline.

    The assets are the three vocabularies and, for a model with images, `from_pixels` and `image_shape`.
    """

    model: ClevrModel
    schema = ClevrConfig
    per_device = True
    host_keys = ("predict.",)
    metrics: ClassVar[Directions] = {
        **dict.fromkeys(("accuracy", "program_accuracy", "iou", "mean_iou", "letter_accuracy"), "max"),
        "location_error": "min",
    }
    start_keys: ClassVar = {
        "start.engine": Part("engine", ("functions", "answers", "from_pixels", "image_shape"), companions=("reader",)),
        "start.generator": Part("generator", ("words", "functions")),
    }
    ensemble_keys = ("model.architecture", "model.task", "model.mask.size", "features.", "data.demo_grid")
    # A start may lack a whole network. `adapt_weights` checks that each one that it has fits.
    new_modules = ("generator", "engine", "baseline", "reader")

    @functools.cached_property
    def vocabularies(self) -> Vocabularies:
        return Vocabularies.from_assets(self.assets)

    @functools.cached_property
    def preprocessor(self) -> Preprocessor:
        settings, from_pixels = self.settings, bool(self.assets.get("from_pixels"))
        data, shape = settings.data, tuple(self.assets.get("image_shape", ()))
        loader = images.Resizer(
            settings.model.pixels.size, data.cache_gb, data.workers, keeps_pixels=from_pixels, rules=self.image_rules
        )
        return Preprocessor(
            from_pixels, shape, FeatureExtractor(settings.features, data.workers, data.cache_gb), loader
        )

    def read_dataset(self, name: str, path: str) -> QuestionDataset:
        data = self.settings.data
        dataset = questions.read_questions(path, data, self.saved_assets or self.inherited_assets)
        image_path = paths.find_companion(data, name, "images") if self.settings.uses_images else None
        known = (self.saved_assets or self.inherited_assets).get("functions", ())
        dataset = dataclasses.replace(
            dataset,
            name=name,
            image_path=image_path,
            workers=data.workers,
            known_functions=known,
            rules=self.image_rules,
            checks_features=self.run_rules.is_strict or name == "test",
        )
        dataset.bad_rows += dataset.respelled_rows()
        return dataset

    def demo_dataset(self, name: str) -> QuestionDataset:
        data = self.settings.data
        return demo.DemoData(name, data.demo_examples, data.cache_gb).questions(self.settings.model.task)

    @property
    def has_demo_test(self) -> bool:
        return True

    def make_source(self, split: QuestionSplit) -> QuestionSource:
        return build_source(split, self.settings, self.vocabularies, self.preprocessor)

    @functools.cached_property
    def _training(self) -> QuestionSource:
        return super().training_data()

    def training_data(self) -> QuestionSource:
        return self._training

    def training_diagnostics(self) -> dict[str, QuestionSource]:
        """Score an evenly spread sample of the training questions beside the validation set."""
        training = self._training
        count = min(self.settings.metrics.training_examples, len(training))
        if not (count and self.splits.valid):
            return {}
        split = dataclasses.replace(training.split.select(np.arange(count) * len(training) // count), name="training")
        return {"training": dataclasses.replace(training, split=split, columns=self.settings.columns(), bucket_count=1)}

    def build_model(self) -> ClevrModel:
        return build_model(self.settings, self.vocabularies, self.preprocessor.from_pixels)

    def init(self, key: PRNGKeyArray) -> Variables:
        batch = {"mask": jnp.ones(1, bool), "letters": jnp.ones((1, 1), jnp.int32), "places": jnp.zeros((1, 1, 2))}
        if self.settings.uses_images:
            batch["image"] = jnp.zeros((1, *self.preprocessor.shape))
        return {**self.model.init(key, batch), **losses.initial_state(self.settings)}

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        if self.settings.model.architecture == "generator":
            return losses.program_terms(self.model, variables, batch, step.key if step.training else None), {}
        return losses.answer_terms(self.model, variables, images.with_image(batch), step, self.settings)

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        return self.infer_ensemble([Member(self, variables)], batch)

    def infer_ensemble(self, members: Sequence[Member["ClevrRecipe"]], batch: Batch) -> dict[str, Array]:
        """The generators write one program together, and every engine runs it."""
        model, batch, outputs = self.model, images.with_image(batch), {}
        if model.generator and "question" in batch:
            first, *others = (x.model.bind_generator(variables) for x, variables in members if x.model.generator)
            found = first.search(batch, self.settings.decode, others)
            outputs = {"program": found.tokens, "truncated": found.truncated}
        elif model.engine:
            outputs = {"program": batch["program"]}
        if not (model.engine or model.baseline):
            return outputs
        ids = outputs["program"] if model.engine else batch["question"]
        logits = mean_logits([recipe.model.answer(variables, batch, ids)[0] for recipe, variables in members])
        if not self.settings.predicts_masks:
            return outputs | {"scores": logits}
        outputs |= losses.compare_masks(logits, batch)
        if "region" in batch:
            # An evaluation keeps every example's outputs, so the mask is reduced to what the report draws.
            outputs["thumbnail"] = jnp.packbits(figures.downsample(outputs.pop("margin") > 0), axis=-1)
        return outputs

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        return predict.Predictor(self, infer).predict(inputs)

    def fit_assets(self, inherited: Assets) -> Assets:
        """Extend the inherited or given vocabularies by the training data's tokens, and choose pixels or features."""
        settings, data = self.settings, self.settings.data
        given = find_vocabularies(data.vocabulary, data.train or "")
        assets: Assets = {name: list(inherited.get(name) or given.get(name, [])) for name in Vocabularies._fields}
        path = None
        if "imported" not in inherited:
            whole = self.splits.usable("train")
            path = whole.dataset.image_path
            for name, column in whole.dataset.tokens.items():
                # Only what the model trains on may add tokens. An engine on sampled programs gains no functions.
                if name in settings.columns(training=True) or not assets[name]:
                    least = data.min_count if name == "words" else 1
                    common = [token for token, count in column.counts(whole.rows).items() if count >= least]
                    new = Vocabulary(assets[name]).missing_from(common)
                    if new and inherited.get(name):
                        logger.info("The vocabulary gains %d %s, such as %r.", len(new), name, new[0])
                    assets[name] += new
        elif not all(assets[name] for name in settings.columns()):
            raise InputError("These weights hold no vocabulary. Name their vocab.json in data.vocabulary.")
        assets["functions"] += Vocabulary(assets["functions"]).missing_from([programs.SCENE])
        if settings.uses_images:
            assets["from_pixels"], assets["image_shape"] = self._image_form(inherited, path)
        return assets

    def _image_form(self, inherited: Assets, path: str | None) -> tuple[bool, list[int]]:
        """Return whether the model takes pixels or features, and their height, width and channels."""
        features = self.settings.features
        if "image_shape" in inherited:
            return inherited["from_pixels"], inherited["image_shape"]
        if path and paths.is_hdf5(path):
            return False, list(images.FeatureFile(path).shape)
        if "imported" in inherited or (path and features.backbone):
            stated = features.shape and (*features.shape[1:], features.shape[0])
            return False, list(stated or FeatureExtractor(features).shape)
        if not path and (side := self.settings.data.demo_grid):
            return False, [side, side, scene_features.CHANNELS]
        if features.backbone:
            logger.info("The demo scenes are read as pixels, so that nothing is downloaded.")
        return True, [*self.settings.model.pixels.size, 3]

    def score(self, source: QuestionSource, outputs: Outputs) -> dict[str, float]:
        return evaluate.score(source, outputs)

    def results(self, source: QuestionSource, outputs: Outputs) -> Iterator[Row]:
        return (evaluate.result_row(source, index, output) for index, output in outputs.items())

    def figures(self, source: QuestionSource, outputs: Outputs) -> list[Gallery]:
        return [] if source.split.name == "training" else figures.draw_results(source, outputs)

    def picture(self, example: Example) -> Picture:
        return figures.draw_example(images.with_image(example), self.vocabularies)

    def sample_input(self, folder: RunFolder) -> list[str]:
        source = self._training
        text = " ".join(source.dataset.tokens[source.columns[0]].row(source.rows[0]))
        if not source.store:
            return [text]
        if isinstance(source.store, images.FeatureArray):
            return []
        photo, flag = source.photo(0), "--question" if "words" in source.columns else "--program"
        arguments = [folder.write("sample.png", encode_png(photo)) if photo else "IMAGE", flag, text]
        if source.letters:
            tokens = json.dumps({"tokens": [source.letters.to_json(source.images[0])]})
            arguments += ["--tokens", folder.write("sample.json", tokens.encode())]
        return arguments

    def check_start(self) -> None:
        warm_start.check_start(self.settings)

    def initial_weights(self) -> Weights:
        settings = self.settings
        if not settings.model.word_vectors:
            return {}
        vectors = read_word_vectors(settings.model.word_vectors, self.vocabularies.words)
        if (size := vectors.shape[1]) != settings.model.text.embedding:
            raise InputError(f"The word vectors have {size} numbers each. Set model.text.embedding to that.")
        networks = (name for name in ("generator", "baseline") if getattr(self.model, name))
        return {f"params/{name}/encoder/embed/embedding": vectors for name in networks}

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        return warm_start.adapt_weights(
            weights, Vocabularies.from_assets(assets), self.vocabularies, fresh, self.settings
        )

    def frozen(self, paths: Collection[str]) -> Collection[str]:
        train = self.settings.train
        is_trained = {"generator": self.settings.trains_generator, "engine": train.engine, "reader": train.engine}
        is_trained["baseline"] = not train.encoder_only
        return [x for x in paths if not (is_trained[x.partition("/")[0]] or x.startswith("baseline/encoder/"))]

    @classmethod
    def translate_checkpoints(cls, notes: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], Assets]:
        return torch_import.translate_checkpoints(notes)

    def import_weights(self, tensors: Weights) -> Weights:
        converted = torch_import.convert_weights(tensors, self.settings, self.vocabularies.functions)
        return converted | by_path(losses.initial_state(self.settings))


RECIPE = ClevrRecipe
