"""Text to layout: a sentence in, object boxes out."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core import hosts
from jtrain.core.recipe import Assets, Batch, Infer, Recipe, Step, Variables, Weights
from jtrain.core.terms import Terms
from jtrain.core.weights import by_path, check_fit, move_token_rows, variable_shapes
from jtrain.data import hub
from jtrain.data.source import Example, Source
from jtrain.data.vocabulary import Vocabulary
from jtrain.data.word_vectors import read_word_vectors
from jtrain.errors import InputError
from jtrain.recipes.layout import demo, figures, losses, metrics, prediction, pytorch, results, sentences
from jtrain.recipes.layout.data import SceneSource
from jtrain.recipes.layout.decoding import compose
from jtrain.recipes.layout.defaults import DEFAULTS, check_config
from jtrain.recipes.layout.model import WORD_VECTORS, LayoutModel, build_model
from jtrain.recipes.layout.sets import SceneSets
from jtrain.runs.folder import RunFolder
from jtrain.runs.outputs import Outputs
from jtrain.runs.pictures import Gallery, Picture


class LayoutRecipe(Recipe):
    model: LayoutModel
    defaults = DEFAULTS
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {
        **dict.fromkeys(metrics.SCORES, "max"),
        **{f"{name}_accuracy": "max" for name in (*losses.COLUMNS, "relation")},
        **{f"{name}_mse": "min" for name in losses.SIDES},
    }
    fixed_keys = ("data.vocabulary", "data.min_count")
    path_keys = ("data.instances",)
    validation_path_keys = ("data.valid_instances",)
    starts_from_backbones = True

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        super().__init__(config, assets, inherited)
        check_config(config)
        self._sets = SceneSets(config.data)
        self._word_vectors: Float[np.ndarray, "words d"] | None = None

    @functools.cached_property
    def reader(self) -> sentences.Reader:
        most = self.config.data.max_tokens
        if self.config.model.bert:
            return sentences.PieceReader(self.assets["tokenizer"], most)
        return sentences.WordReader(Vocabulary(self.assets["vocabulary"]), most)

    def fit_assets(self, inherited: Assets) -> Assets:
        config, categories = self.config, self._sets.categories()
        if inherited and ("bert" in inherited) != bool(config.model.bert):
            raise InputError(f"{config.init_from} has another text encoder. Set model.bert as it was set there.")
        # The classes keep their ids, where the weights know them all.
        if set(categories) <= set(inherited.get("categories", [])) and config.data.train:
            categories = inherited["categories"]
        if not config.model.bert:
            return {"categories": categories} | self._fit_words(categories, inherited)
        described = {x: inherited[x] for x in ("bert", "tokenizer")} if inherited else None
        return {"categories": categories} | (described or sentences.describe_bert(config.model.bert))

    def _fit_words(self, categories: list[str], inherited: Assets) -> Assets:
        config, vector_size = self.config, inherited.get("vector_size")
        if config.data.vocabulary:
            vocabulary = Vocabulary(sentences.read_vocabulary(config.data.vocabulary))
        else:
            captions = (caption for scene in self._sets.training(categories) for caption in scene.captions)
            written = (word for caption in captions for word in sentences.split_words(caption))
            vocabulary = Vocabulary(inherited.get("vocabulary", [])).extended(written, config.data.min_count)
        if not vocabulary.tokens:
            raise InputError(f"No word is in the captions {config.data.min_count} times. Lower data.min_count.")
        if config.model.word_vectors:
            self._word_vectors = read_word_vectors(config.model.word_vectors, vocabulary)
            vector_size = self._word_vectors.shape[1]
        return {"vocabulary": list(vocabulary.tokens), "vector_size": vector_size}

    def training_data(self) -> SceneSource:
        data, scenes = self.config.data, self._sets.training(self.assets["categories"])
        return SceneSource(scenes, self.reader, self.model.grid, data.max_objects, data.buckets, each_caption=False)

    def validation_data(self) -> dict[str, Source]:
        if not (scenes := self._sets.validation(self.assets["categories"])):
            return {}
        limit = self.config.data.max_objects
        return {"valid": SceneSource(scenes, self.reader, self.model.grid, limit, buckets=1, each_caption=True)}

    def build_model(self) -> LayoutModel:
        if self.config.model.bert and self.config.data.max_tokens > (
            most := self.assets["bert"]["max_position_embeddings"]
        ):
            raise InputError(f"{self.config.model.bert} reads at most {most} tokens. Lower data.max_tokens.")
        return build_model(self.config, self.assets)

    def init(self, key: PRNGKeyArray) -> Variables:
        ones = jnp.ones((1, 1), jnp.int32)
        variables = dict(self.model.init(key, ones, ones[0], jnp.zeros((1, 1, 4), jnp.int32)))
        if self._word_vectors is not None:
            variables["params"]["text"]["words"]["embedding"] = jnp.asarray(self._word_vectors)
        return variables

    def pretrained(self) -> str | None:
        return self.config.model.bert and hub.model_file(self.config.model.bert, "model.safetensors")

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        settings, rows = self.config.loss, batch["rows"]
        sentence = batch["tokens"], batch["length"], step.training
        text: Any = self.model.apply(variables, *sentence, method="read", rngs={"dropout": step.key})
        history = rows
        if step.training and not settings.teacher_forcing:
            history = compose(self.model, *lax.stop_gradient((variables, text)), rows.shape[1]).rows
        what, where = cast(Any, self.model.apply(variables, text, history, rows[..., 0], method="follow"))
        terms = losses.prediction_terms(self.model, what, where, batch, settings)
        return terms | losses.attention_terms(what.log_attention, text, rows[..., 0], batch["mask"], settings), {}

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        decode = self.config.decode
        text: Any = self.model.apply(variables, batch["tokens"], batch["length"], method="read")
        keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(np.uint32(decode.seed)), batch["draw"])
        composed = compose(self.model, variables, text, decode.max_length, decode.temperature, keys)._asdict()
        confidence = jnp.take_along_axis(composed.pop("class_probabilities"), composed["rows"][..., :1], -1)
        return composed | {"confidence": confidence[..., 0]}

    def score(self, source: Source, outputs: Mapping[int, Example]) -> dict[str, float]:
        return results.score(results.gather(cast(SceneSource, source), outputs))

    def results(self, source: Source, outputs: Mapping[int, Example]) -> Iterator[dict[str, Any]]:
        gathered, categories = results.gather(cast(SceneSource, source), outputs), self.assets["categories"]
        for key, write in (("scenes", results.write_scenes), ("matches", results.write_matches)):
            if folder := self.config.metrics[key]:
                hosts.on_first(functools.partial(write, gathered, categories, folder))
        for result, output in zip(gathered, outputs.values(), strict=True):
            row = {"input": result.caption, "image_id": result.scene.image_id}
            row |= {"labels": prediction.list_objects(result.scene.layout, categories)}
            yield row | prediction.describe(output, self.reader(result.caption), categories) | result.comparison.scores

    def figures(self, source: Source, outputs: Mapping[int, Example]) -> list[Gallery]:
        return results.draw_galleries(results.gather(cast(SceneSource, source), outputs), self.assets["categories"])

    def picture(self, example: Example) -> Picture:
        layout = prediction.read_layout(
            {"rows": example["rows"], "boxes": self.model.grid.boxes(example["rows"][:, 1:])}
        )
        tokens = self.reader.spell(example["tokens"][: example["length"]].tolist())
        return Picture(figures.draw_layout(layout, self.assets["categories"]), {"Tokens": " ".join(tokens)})

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        outputs = Outputs(self.config.predict.output, self.folder) if self.config.predict.write else None
        return prediction.Predictor(self.reader, self.assets["categories"], outputs)(inputs, infer)

    def sample_input(self, folder: RunFolder) -> str:
        return self._sets.training(self.assets["categories"])[0].captions[0] if self.config.data.train else demo.SAMPLE

    def import_weights(self, tensors: Weights) -> Weights:
        if pytorch.has_gru(tensors) and not self.config.data.vocabulary:
            raise InputError(
                "These weights have Text2Scene's GRU, and do not hold its words. Use --config=layout_text2scene, and "
                "name its layout_lang_vocab.json in data.vocabulary."
            )
        converted, expected = pytorch.convert(tensors), by_path(variable_shapes(self))
        # Left at random, a text encoder that is meant to be pretrained would train on, badly and unnoticed.
        text, wanted = ({path: x[path] for path in x if path.startswith("params/text/")} for x in (converted, expected))
        wanted = {path: x for path, x in wanted.items() if path in text or "/pooler/" not in path}
        check_fit(text, wanted, "The text encoder", "Set model.bert or data.vocabulary to what it was made with.")
        return converted

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        if self.config.model.bert:
            return weights
        old, new = (Vocabulary(known.get("vocabulary", [])) for known in (assets, self.assets))
        return move_token_rows(weights, fresh, {WORD_VECTORS: 0}, old, new)


RECIPE = LayoutRecipe
