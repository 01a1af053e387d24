"""The layout recipe, which trains Text2Scene to turn a sentence into object boxes."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jtrain.contract.checks import variable_shapes
from jtrain.contract.dataset_recipe import DatasetRecipe
from jtrain.contract.recipe import Assets, Batch, Directions, Infer, Member, Outputs, Row, Step
from jtrain.contract.terms import Terms
from jtrain.data.formats import hub
from jtrain.data.formats.word_vectors import read_word_vectors
from jtrain.data.source import Example
from jtrain.data.splits import Split
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.layout import evaluate, figures, losses, metrics, predict
from jtrain.recipes.layout.compat import torch_import
from jtrain.recipes.layout.config import INSTANCES_KEYS, LayoutConfig
from jtrain.recipes.layout.data import coco, demo, tokenization
from jtrain.recipes.layout.data.dataset import Layout, SceneDataset
from jtrain.recipes.layout.data.source import SceneSource, text_example
from jtrain.recipes.layout.models import decoding, warm_start
from jtrain.recipes.layout.models.model import WORD_VECTORS, LayoutModel, build_model
from jtrain.reporting.pictures import Gallery, Picture
from jtrain.storage.outputs import OutputFolder
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.weights import PARTIAL_FIT_REMEDY, Variables, Weights, by_path, check_fit, move_rows


class LayoutRecipe(DatasetRecipe[LayoutConfig, SceneDataset, SceneSource]):
    """Trains on COCO's captions and boxes, with a GRU or BERT as the text encoder.

    The assets are `categories`, and either the GRU's `vocabulary` and `vector_size`, or `bert` and `tokenizer`.
    """

    model: LayoutModel
    schema = LayoutConfig
    per_device = True
    host_keys = ("predict.",)
    metrics: ClassVar[Directions] = {
        **dict.fromkeys(metrics.SCORES, "max"),
        **{f"{name}_accuracy": "max" for name in (*losses.COLUMNS, "relation")},
        **{f"{name}_mse": "min" for name in losses.COORDINATES},
    }
    starts_from_backbones = True
    ensemble_keys = ("data.max_tokens", "model.grid", "model.head", "model.inventory")
    ensemble_assets = ("categories", "vocabulary", "tokenizer")

    def read_dataset(self, name: str, path: str) -> SceneDataset:
        data, key = self.settings.data, INSTANCES_KEYS[name]
        reader = coco.CocoReader(path, getattr(data, key), key)
        if name != "train" or self.saved_assets:
            return reader.read(self.categories, data.min_area)
        # A warm start keeps its list of categories if the data adds none to it.
        own, inherited = list(dict.fromkeys(reader.categories.values())), self.inherited_assets.get("categories", [])
        return reader.read(inherited if set(own) <= set(inherited) else own, data.min_area)

    def demo_dataset(self, name: str) -> SceneDataset:
        return demo.generate(name, self.settings.data.demo_examples)

    @property
    def has_demo_test(self) -> bool:
        return True

    def make_source(self, split: Split[SceneDataset]) -> SceneSource:
        return SceneSource(split, self.tokenizer, self.model.grid, self.settings)

    def build_model(self) -> LayoutModel:
        return build_model(self.settings, self.assets)

    def init(self, key: PRNGKeyArray) -> Variables:
        ones = jnp.ones((1, 1), jnp.int32)
        return dict(self.model.init(key, ones, ones[0], jnp.zeros((1, 1, 4), jnp.int32)))

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        model, config = self.model.bind(variables, rngs={"dropout": step.key}), self.settings.loss
        text = model.encode(batch["tokens"], batch["length"], step.training)
        history = rows = batch["rows"]
        if step.training and not config.teacher_forcing:
            reader = decoding.Reader(self.model, *lax.stop_gradient((variables, text)))
            history = decoding.decode([reader], rows.shape[1]).rows
        what, where = model.teacher_force(text, history, rows[..., 0])
        terms = losses.prediction_terms(model, what, where, batch, config)
        if self.settings.model.inventory:
            inventory = model.predict_inventory(text)
            terms["inventory_loss"] = losses.inventory_term(inventory, batch, config.inventory_weight)
        return terms | losses.attention_terms(what, batch, config), {}

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        return self.infer_ensemble([Member(self, variables)], batch)

    def infer_ensemble(self, members: Sequence[Member["LayoutRecipe"]], batch: Batch) -> dict[str, Array]:
        config = self.settings.decode
        readers = [
            decoding.Reader(x.model, variables, x.model.bind(variables).encode(batch["tokens"], batch["length"]))
            for x, variables in members
        ]
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(np.uint32(config.seed)), batch["draw"])
        decoded = decoding.decode(readers, config.max_length, config.temperature, keys, config.threshold)._asdict()
        confidence = jnp.take_along_axis(decoded.pop("class_probabilities"), decoded["rows"][..., :1], -1)
        return decoded | {"confidence": confidence[..., 0]}

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        folder = OutputFolder(self.settings.predict.output, self.folder) if self.settings.predict.write else None
        return predict.predict_layouts(inputs, infer, self.tokenizer, self.categories, folder)

    def prediction_examples(self) -> Iterable[Example]:
        return [text_example([1], self.tokenizer.max_tokens)]

    def fit_assets(self, inherited: Assets) -> Assets:
        model, assets = self.settings.model, {"categories": self.categories}
        if inherited and ("bert" in inherited) != bool(model.bert):
            raise InputError(f"{self.settings.init_from} has another text encoder. Set model.bert as it was set there.")
        if model.bert:
            return (inherited or tokenization.read_bert_assets(model.bert)) | assets
        size = self._word_vectors.shape[1] if model.word_vectors else inherited.get("vector_size")
        return assets | {"vocabulary": self._fitted_vocabulary.tokens, "vector_size": size}

    def score(self, source: SceneSource, outputs: Outputs) -> dict[str, float]:
        return evaluate.score(evaluate.compare(source, outputs))

    def results(self, source: SceneSource, outputs: Outputs) -> list[Row]:
        return [evaluate.describe(x, self.tokenizer, self.categories) for x in evaluate.compare(source, outputs)]

    def write_results(self, source: SceneSource, outputs: Outputs) -> None:
        config = self.settings.metrics
        for folder, write in ((config.scenes, evaluate.write_scenes), (config.matches, evaluate.write_matches)):
            if folder:
                write(evaluate.compare(source, outputs), self.categories, RunFolder(folder))

    def figures(self, source: SceneSource, outputs: Outputs) -> list[Gallery]:
        return evaluate.draw_galleries(evaluate.compare(source, outputs), self.categories)

    def picture(self, example: Example) -> Picture:
        layout = Layout.from_steps(example | {"boxes": self.model.grid.boxes(example["rows"][:, 1:])})
        tokens = self.tokenizer.to_tokens(example["tokens"][: example["length"]].tolist())
        return Picture(figures.draw_layout(layout, self.categories), {"Tokens": " ".join(tokens)})

    def sample_input(self, folder: RunFolder) -> str:
        return self.training_data().items[0][0].captions[0] if self.settings.data.train else demo.SAMPLE

    def pretrained(self) -> str | None:
        return self.settings.model.bert and hub.model_weights(self.settings.model.bert)

    def initial_weights(self) -> Weights:
        return {WORD_VECTORS: self._word_vectors} if self.settings.model.word_vectors else {}

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        if "vocabulary" in assets:
            weights = move_rows(weights, fresh, {WORD_VECTORS: 0}, assets["vocabulary"], self.assets["vocabulary"])
        old = assets.get("categories", [])
        return warm_start.move_class_rows(weights, fresh, old, self.categories, self.settings.model)

    def import_weights(self, tensors: Weights) -> Weights:
        expected = by_path(variable_shapes(self))
        converted = torch_import.convert(tensors, expected, bool(self.settings.data.vocabulary))
        is_whole_model = not all(path.startswith("params/text/") for path in converted)
        if is_whole_model and self.settings.init_from and not self.settings.partial_start:
            check_fit(converted, expected, self.settings.init_from, PARTIAL_FIT_REMEDY)
        return converted

    @property
    def categories(self) -> list[str]:
        """The category names in the order of their class ids. Reading data needs them before the assets are fitted."""
        if self.saved_assets:
            return self.saved_assets["categories"]
        return self.splits.dataset("train").categories if self.settings.data.train else demo.COCO_CATEGORIES

    @functools.cached_property
    def tokenizer(self) -> tokenization.Tokenizer:
        max_tokens = self.settings.data.max_tokens
        if self.settings.model.bert:
            return tokenization.WordPieceTokenizer(self.assets["tokenizer"], max_tokens)
        return tokenization.WordTokenizer(Vocabulary(self.assets["vocabulary"]), max_tokens)

    @functools.cached_property
    def _fitted_vocabulary(self) -> Vocabulary:
        """A new run's words: those of `data.vocabulary`, or else the inherited ones and then the captions'."""
        data = self.settings.data
        if data.vocabulary:
            vocabulary = tokenization.read_vocabulary(data.vocabulary)
        else:
            scenes = self.splits.dataset("train").select(self.splits.train.rows)
            words = (word for scene in scenes for x in scene.captions for word in tokenization.split_words(x))
            vocabulary = Vocabulary(self.inherited_assets.get("vocabulary", [])).extended(words, data.min_count)
        if not vocabulary.tokens:
            raise InputError(f"No word occurs {data.min_count} times in the captions. Lower data.min_count.")
        return vocabulary

    @functools.cached_property
    def _word_vectors(self) -> Float[np.ndarray, "words d"]:
        """Cached, because the file may have gigabytes, and both the assets and the initial weights need it."""
        assert self.settings.model.word_vectors
        return read_word_vectors(self.settings.model.word_vectors, self._fitted_vocabulary)


RECIPE = LayoutRecipe
