"""CLEVR: an image and a question in, an answer out."""

import functools
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray, UInt8
from ml_collections import ConfigDict

from jtrain.core.recipe import Assets, Batch, Infer, Part, Recipe, Step, Variables, Weights
from jtrain.core.terms import Terms
from jtrain.data.images import encode_png
from jtrain.data.source import Example, Source
from jtrain.data.vocabulary import Vocabulary
from jtrain.data.word_vectors import read_word_vectors
from jtrain.errors import InputError
from jtrain.recipes.clevr import adaptation, figures, losses, metrics, pytorch
from jtrain.recipes.clevr.data import QuestionSource, report_unknown
from jtrain.recipes.clevr.defaults import (
    BASELINES,
    DEFAULTS,
    check_config,
    draws_masks,
    has_generator,
    reads_letters,
    reinforces,
    sees_images,
    trains_generator,
)
from jtrain.recipes.clevr.model import Reasoner, Vocabularies, build_reasoner
from jtrain.recipes.clevr.prediction import Predictor
from jtrain.recipes.clevr.programs import SCENE
from jtrain.recipes.clevr.questions import HDF5, Questions
from jtrain.recipes.clevr.sets import QuestionSets
from jtrain.recipes.clevr.stores import FeatureStore, Store, View
from jtrain.runs.folder import RunFolder
from jtrain.runs.pictures import Gallery, Picture

logger = logging.getLogger(__name__)

_VIEW = ("from_pixels", "image_shape")


class ClevrRecipe(Recipe):
    model: Reasoner
    defaults = DEFAULTS
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {
        **dict.fromkeys(("accuracy", "program_accuracy", "iou", "mean_iou", "letter_accuracy"), "max"),
        "location_error": "min",
    }
    fixed_keys = ("data.min_count",)
    path_keys = ("data.images", "data.scenes", "data.tokens")
    validation_path_keys = (
        "data.valid_images",
        "data.valid_scenes",
        "data.valid_tokens",
        "data.vocabulary",
        "data.families",
        "data.local_copy",
    )
    start_keys: ClassVar[Mapping[str, Part]] = {
        "start.engine": Part("engine", ("functions", "answers", *_VIEW)),
        "start.generator": Part("generator", ("words", "functions")),
    }

    @classmethod
    def translate_checkpoints(cls, notes: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], Assets]:
        keys, assets = pytorch.translate(notes)
        return keys, assets | {"imported": True}

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        super().__init__(config, assets, inherited)
        check_config(config)
        if assets is None and not (inherited and "imported" in inherited):
            adaptation.check_starts(config)
        known = assets or inherited or {}
        self._sets = QuestionSets(config, {name: known[name] for name in Vocabularies._fields if known.get(name)})
        self._word_vectors: Float[np.ndarray, "words d"] | None = None
        self._training: QuestionSource | None = None
        self._sample: QuestionSource | None = None
        kind = config.model.architecture
        self._needs = ["words"] * (kind != "engine" or has_generator(config))
        self._needs += ["functions"] * (kind == "generator" or not self._needs)
        self._needs += ["answers"] * (kind != "generator" and not draws_masks(config))
        self._training_needs = [
            *dict.fromkeys(self._needs + ["functions"] * (config.train.on_programs and kind not in BASELINES))
        ]

    @functools.cached_property
    def vocabularies(self) -> Vocabularies:
        return _vocabularies(self.assets)

    @functools.cached_property
    def _view(self) -> View:
        return View(bool(self.assets.get("from_pixels")), tuple(self.assets.get("image_shape", ())))

    def fit_assets(self, inherited: Assets) -> Assets:
        config, is_import = self.config, "imported" in inherited
        given = self._sets.vocabulary_file(config.data.train)
        assets: Assets = {name: list(inherited.get(name) or given.get(name, [])) for name in Vocabularies._fields}
        if is_import and not all(assets[name] for name in self._needs):
            raise InputError("These weights hold no vocabulary. Name their vocab.json in data.vocabulary.")
        # Only what the model trains on may add tokens: a generator's own programs take none from the data.
        for name, column in {} if is_import else self._sets.whole("train").tokens.items():
            if name in self._training_needs or not assets[name]:
                least = config.data.min_count if name == "words" else 1
                common = sorted(token for token, count in column.counts().items() if count >= least)
                if inherited.get(name) and (new := Vocabulary(assets[name]).missing_from(common)):
                    logger.info("The vocabulary gains %d %s, such as %r.", len(new), name, new[0])
                assets[name] = Vocabulary(assets[name]).extended(common).tokens
        assets["functions"] = Vocabulary(assets["functions"]).extended([SCENE]).tokens
        if config.model.word_vectors and not is_import:
            self._word_vectors = read_word_vectors(config.model.word_vectors, Vocabulary(assets["words"]))
            if (size := self._word_vectors.shape[1]) != config.model.text.embedding:
                raise InputError(f"The word vectors have {size} numbers each. Set model.text.embedding to that.")
        return assets | (self._fit_view(inherited) if sees_images(config) else {})

    def _fit_view(self, inherited: Assets) -> Assets:
        if "image_shape" in inherited:
            return {name: inherited[name] for name in _VIEW}
        features, address = self.config.features, None if "imported" in inherited else self._sets.address("train")
        if address and address.lower().endswith(HDF5):
            return {"from_pixels": False, "image_shape": list(FeatureStore(address).shape)}
        if "imported" in inherited or (address and features.backbone):
            shape = np.roll(features.shape, -1).tolist() if features.shape else list(self._sets.extractor.shape)
            return {"from_pixels": False, "image_shape": shape}
        if features.backbone:
            logger.info("The built-in scenes are read as pixels, so that nothing is downloaded.")
        return {"from_pixels": True, "image_shape": [*self.config.model.pixels.size, 3]}

    def _store(self, name: str) -> Store:
        return self._sets.store(name, self._view.from_pixels)

    def _source(self, questions: Questions, name: str, buckets: int, needs: Collection[str]) -> QuestionSource:
        store = self._store(name) if sees_images(self.config) else None
        if store:
            self._view.check(store.shape, f"The images of {questions.origin}")
        masks = self._sets.masks(questions, name) if draws_masks(self.config) else None
        letters = self._sets.letters(questions, name) if reads_letters(self.config) else None
        return QuestionSource(questions, store, self.vocabularies, needs, buckets, masks, letters)

    def training_data(self) -> QuestionSource:
        self._training = self._source(self._sets.training(), "train", self.config.data.buckets, self._training_needs)
        report_unknown(self._training.questions, self.vocabularies, self._training_needs)
        return self._training

    def validation_data(self) -> dict[str, Source]:
        if (questions := self._sets.validation()) is None:
            return {}
        if not (self._training or self.config.data.train or self.config.data.valid):
            logger.info("data.valid is not set, so these scores are on built-in demo data.")
        sources: dict[str, Source] = {"valid": self._source(questions, "valid", 1, self._needs)}
        report_unknown(questions, self.vocabularies, self._needs)
        if self._training and (count := min(self.config.metrics.training_examples, len(self._training))):
            rows = np.arange(count) * len(self._training) // count
            sources["training"] = self._sample = self._training.sample(rows, self.vocabularies, self._needs)
        return sources

    def build_model(self) -> Reasoner:
        return build_reasoner(self.config, self.vocabularies, self._view.from_pixels)

    def init(self, key: PRNGKeyArray) -> Variables:
        images = jnp.zeros((1, *self._view.shape), jnp.uint8 if self._view.from_pixels else jnp.float32)
        batch = {"mask": jnp.ones(1, bool), "letters": jnp.ones((1, 1), jnp.int32), "places": jnp.zeros((1, 1, 2))}
        variables = dict(self.model.init(key, batch | ({"image": images} if sees_images(self.config) else {})))
        for network in variables["params"].values():
            if self._word_vectors is not None and "encoder" in network:
                network["encoder"]["embed"]["embedding"] = jnp.asarray(self._word_vectors)
        return variables | (
            {losses.REINFORCE: {"reward": {"baseline": jnp.float32(0)}}} if reinforces(self.config) else {}
        )

    def frozen(self, paths: Collection[str]) -> Collection[str]:
        train = self.config.train
        trained = ["generator/"] * trains_generator(self.config) + ["engine/", "reader/"] * train.engine
        trained += ["baseline/encoder/" if train.encoder_only else "baseline/"]
        return [path for path in paths if not path.startswith(tuple(trained))]

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        if self.config.model.architecture == "generator":
            return losses.on_programs(self.model, variables, batch, step.key if step.training else None), {}
        return losses.on_answers(self.model, variables, batch, step, self.config)

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        outputs, decode = {}, self.config.decode
        if self.model.generator and "question" in batch:
            found = self.model.programmer(variables).search(
                batch["question"], batch["mask"], decode.max_length, decode.beam
            )
            outputs = {"program": found.tokens, "truncated": found.truncated}
        elif self.model.engine:
            outputs = {"program": batch["program"]}
        if self.config.model.architecture != "generator":
            ids = batch["question"] if self.config.model.architecture in BASELINES else outputs["program"]
            logits, _ = self.model.answer(variables, batch, ids)
            outputs |= _mask_outputs(logits, batch) if draws_masks(self.config) else {"scores": logits}
        return outputs

    def score(self, source: Source, outputs: Mapping[int, Example]) -> dict[str, float]:
        return metrics.score(cast(QuestionSource, source).questions, outputs, self.vocabularies)

    def results(self, source: Source, outputs: Mapping[int, Example]) -> Iterator[dict[str, Any]]:
        questions = cast(QuestionSource, source).questions
        return (metrics.judge(questions, index, output, self.vocabularies) for index, output in outputs.items())

    def figures(self, source: Source, outputs: Mapping[int, Example]) -> list[Gallery]:
        return (
            []
            if source is self._sample
            else figures.draw_results(cast(QuestionSource, source), outputs, self.vocabularies)
        )

    def picture(self, example: Example) -> Picture:
        return figures.draw_example(example, self.vocabularies)

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        return self.predictor(infer)(inputs, self.folder)

    def predictor(self, infer: Infer) -> Predictor:
        return Predictor(self.config, self.vocabularies, self._sets, self._view, infer)

    @property
    def picture_size(self) -> tuple[int, ...]:
        return self._view.shape[:2] if self._view.from_pixels else self._sets.extractor.size

    def see(self, pixels: UInt8[Array, "b height width 3"]) -> Array:
        """Turn pictures of `picture_size` into the model's images, inside a compiled program."""
        if self._view.from_pixels:
            return pixels
        self._view.check(self._sets.extractor.shape, "The network under `features`")
        return self._sets.extractor.traced(pixels)

    def sample_input(self, folder: RunFolder) -> list[str]:
        assert self._training
        questions, store = self._training.questions, self._training.store
        name, flag = ("words", "--question") if "words" in self._needs else ("functions", "--program")
        text = " ".join(questions.tokens[name].row(0))
        if not store:
            return [text]
        if not (photo := store.photo(int(questions.images[0]))):
            return ["IMAGE", flag, text]
        arguments = [folder.write("sample.png", encode_png(photo)), flag, text]
        if not (letters := self._training.letters):
            return arguments
        listed = json.dumps({"tokens": [letters.listed(questions.images[0])]})
        return [*arguments, "--tokens", folder.write("sample.json", listed.encode())]

    def import_weights(self, tensors: Weights) -> Weights:
        baseline = {f"{losses.REINFORCE}/reward/baseline": np.zeros((), np.float32)} if reinforces(self.config) else {}
        return pytorch.convert(tensors, self.config, self.vocabularies.functions) | baseline

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        has_vectors = self._word_vectors is not None
        adapted = adaptation.adapt(weights, _vocabularies(assets), self.vocabularies, fresh, has_vectors)
        return adapted | {path: weight for path, weight in fresh.items() if path.startswith(losses.REINFORCE)}


def _mask_outputs(logits: Float[Array, "b h w 2"], batch: Batch) -> dict[str, Array]:
    margin = logits[..., 1] - logits[..., 0]
    if "region" not in batch:
        return {"margin": margin}
    intersection, union = losses.overlap(margin > 0, batch["region"])
    sketch = jnp.packbits(figures.shrink(margin > 0).reshape(len(margin), -1), axis=1)
    return {"intersection": intersection, "union": union, "sketch": sketch}


def _vocabularies(assets: Assets) -> Vocabularies:
    return Vocabularies(*(Vocabulary(assets.get(name, [])) for name in Vocabularies._fields))


RECIPE = ClevrRecipe
