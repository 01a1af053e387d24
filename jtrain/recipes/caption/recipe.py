"""`CaptionRecipe`: audio captioning, trained by cross-entropy or self-critically."""

import io
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import soundfile
from jax import Array
from jaxtyping import PRNGKeyArray

from jtrain.contract.dataset_recipe import DatasetRecipe
from jtrain.contract.recipe import Assets, Batch, Directions, Infer, Member, Outputs, Part, Row, Step
from jtrain.contract.terms import Terms
from jtrain.data.dataset import DEMO
from jtrain.data.formats.word_vectors import read_word_vectors
from jtrain.data.pipeline.plan import SMALL_BATCH
from jtrain.data.source import Example
from jtrain.data.splits import Split
from jtrain.data.vocabulary import Vocabulary
from jtrain.errors import InputError, list_some
from jtrain.recipes.caption import evaluate, losses, own_metrics, spice
from jtrain.recipes.caption.compat.torch_import import convert_audiocaption, convert_encoder
from jtrain.recipes.caption.config import CaptionConfig
from jtrain.recipes.caption.data.audio import AudioFile
from jtrain.recipes.caption.data.audio_index import AudioIndex
from jtrain.recipes.caption.data.captions import Captions, read_captions, read_vocabulary
from jtrain.recipes.caption.data.dataset import CaptionedAudio, ClipDataset
from jtrain.recipes.caption.data.demo import MAX_EVAL_CLIPS, DemoAudio
from jtrain.recipes.caption.data.frontend import FrontEnd
from jtrain.recipes.caption.data.loader import FeatureLoader
from jtrain.recipes.caption.data.preprocess import Preprocessor, fit_scaler
from jtrain.recipes.caption.data.source import ClipSource
from jtrain.recipes.caption.figures import draw_example, draw_results
from jtrain.recipes.caption.models.decoding import BoundModel, search_together
from jtrain.recipes.caption.models.model import TOKEN_AXES, WORD_VECTORS, Captioner, build_model
from jtrain.recipes.caption.predict import predict_clips, silent_clips
from jtrain.recipes.caption.rewards import Reward
from jtrain.reporting.pictures import Gallery, Picture
from jtrain.storage.run_folder import RunFolder
from jtrain.storage.weights import Variables, Weights, move_rows

logger = logging.getLogger(__name__)

_SCORES = ("cider", "bleu_1", "bleu_2", "bleu_3", "bleu_4", "rouge_l", "token_accuracy", "spice", "spider")


class CaptionRecipe(DatasetRecipe[CaptionConfig, ClipDataset, ClipSource]):
    """Generates a sentence that describes an audio clip. Setting `reinforce.reward` makes training self-critical.

    Its assets are `vocabulary`, `vector_size` (of pretrained word vectors), `scaler` (the mel bands' statistics) and
    `hearing`, which holds the keys that define the features. A warm start must have the same values for those.
    """

    model: Captioner
    schema = CaptionConfig
    per_device = True
    host_keys = ("predict.",)
    start_keys: ClassVar = {
        "start.encoder": Part(
            "encoder", ("scaler", "hearing"), convert=lambda recipe, tensors: convert_encoder(tensors, recipe.settings)
        )
    }
    ensemble_keys = ("data.language",)
    ensemble_assets = ("vocabulary", "scaler", "hearing")

    @property
    def metrics(self) -> Directions:  # type: ignore[override]
        own = map(own_metrics.metric_name, self.settings.metrics.functions)
        return {**dict.fromkeys((*_SCORES, *own), "max"), "wer": "min"}

    def read_dataset(self, name: str, path: str) -> ClipDataset:
        data = self.settings.data
        parts = []
        for file, audio in data.sets(name):
            captions = self._read_captions(file)
            location = audio or data.root or os.path.dirname(file)
            index = AudioIndex(location, data.root, adds_suffixes=self.run_rules.completes_suffixes)
            parts.append(CaptionedAudio(captions, index.find))
        return ClipDataset(name, " and ".join(file for file, _ in data.sets(name)), self._loader, parts)

    def demo_dataset(self, name: str) -> ClipDataset:
        count = self.settings.data.demo_examples
        audio = [DemoAudio(name, number) for number in range(count if name == "train" else min(count, MAX_EVAL_CLIPS))]
        clips = [x.clip() for x in audio]
        return ClipDataset(name, DEMO, self._loader, [CaptionedAudio((clips, []), lambda clip: audio[clip.line - 1])])

    def make_source(self, split: Split[ClipDataset]) -> ClipSource:
        settings, dataset = self.settings, split.dataset
        if settings.metrics.spice:
            spice.check_installed()
        own_metrics.check_importable(settings.metrics.functions)
        if silent := [dataset.place(row) for row in split.rows if dataset.scan.is_silent[row]]:
            logger.warning("These clips of %s are silent, and are used anyway: %s", dataset.origin, list_some(silent))
        reward_vocabulary = self._reward.vocabulary if split.name == "train" and settings.reinforce.reward else None
        return ClipSource(split, settings, self._preprocess, self.vocabulary, reward_vocabulary)

    def build_model(self) -> Captioner:
        return build_model(self.settings, len(self.vocabulary), self.assets["vector_size"])

    def init(self, key: PRNGKeyArray) -> Variables:
        frames, ones = jnp.zeros((1, self._preprocess.stride, self.settings.audio.mels)), jnp.ones((1, 1), jnp.int32)
        return dict(self.model.init(key, frames, ones[0], ones))

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        dropout_key, key = jax.random.split(step.key)
        model = BoundModel(self.model, variables, dropout_key if step.training else None)
        encoded, changed = model.encode(batch)
        if step.training and self.settings.reinforce.reward:
            terms = losses.self_critical(model, encoded, batch, key, self._reward, self.settings.reinforce.temperature)
        else:
            terms = losses.cross_entropy(model, encoded, batch, step, key, self.settings.loss)
        return terms, changed

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        return self.infer_ensemble([Member(self, variables)], batch)

    def infer_ensemble(self, members: Sequence[Member["CaptionRecipe"]], batch: Batch) -> dict[str, Array]:
        """The attention that the report shows is the first member's."""
        if len({recipe.settings.architecture.stride for recipe, _ in members}) > 1:
            raise InputError("The members of an ensemble must pool time by the same factor, in model.pools.")
        decode = self.settings.decode
        models = [BoundModel(recipe.model, variables) for recipe, variables in members]
        encodings = [(model, model.encode(batch)[0]) for model in models]
        decoded = search_together(encodings, batch["mask"], decode.max_length, decode.beam)
        model, encoded = encodings[0]
        _, attention = model.teacher_force(encoded, decoded.tokens)
        return decoded._asdict() | ({} if attention is None else {"attention": attention.astype(jnp.float32)})

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        return predict_clips(inputs, infer, self.settings, self._front_end, self._preprocess, self.vocabulary)

    @property
    def cpu_prediction_batch_size(self) -> int | None:
        return SMALL_BATCH  # A larger batch is no faster, and would be another program for each length.

    def prediction_examples(self) -> Iterable[Example]:
        return silent_clips(self._front_end, self._preprocess)

    def fit_assets(self, inherited: Assets) -> Assets:
        settings, scaler = self.settings, inherited.get("scaler")
        keys = {f"audio.{key}": value for key, value in vars(settings.audio).items()}
        keys["data.standardise"] = settings.data.standardise
        if flags := [f"--config.{key}={was}" for key, was in inherited.get("hearing", {}).items() if keys[key] != was]:
            start = settings.start.encoder or settings.init_from
            raise InputError(f"{start} was trained on other audio features. Pass {' '.join(flags)}.")
        vector_size = self._word_vectors[WORD_VECTORS].shape[1] if self._word_vectors else inherited.get("vector_size")
        if settings.data.standardise and not scaler:
            scaler = fit_scaler(self.splits.train)
        words = self._new_vocabulary.tokens
        return {"vocabulary": words, "vector_size": vector_size, "scaler": scaler, "hearing": keys}

    def score(self, source: ClipSource, outputs: Outputs) -> dict[str, float]:
        return evaluate.score(source, outputs)

    def results(self, source: ClipSource, outputs: Outputs) -> Iterator[Row]:
        return evaluate.results(source, outputs)

    def figures(self, source: ClipSource, outputs: Outputs) -> list[Gallery]:
        return draw_results(source, outputs)

    def picture(self, example: Example) -> Picture:
        return draw_example(example, self.vocabulary, self.settings.data.language)

    def sample_input(self, folder: RunFolder) -> str:
        data, rate = self.settings.data, self.settings.audio.rate
        if data.train:
            audio = self.splits.train.dataset.audio[self.splits.train.rows[0]]
            return audio.path if isinstance(audio, AudioFile) else str(data.sets("train")[0][1])
        soundfile.write(content := io.BytesIO(), DemoAudio("valid", 0).samples(rate), rate, format="WAV")
        return folder.write("sample.wav", content.getvalue())

    def check_start(self) -> None:
        if self.settings.reinforce.reward and not self.settings.init_from:
            raise InputError(
                "Self-critical training starts from a trained model. Train one by cross-entropy first, as in "
                "`jtrain train --config=caption`, and name its run, as in --config.init_from=runs/caption-demo."
            )

    def initial_weights(self) -> Weights:
        return self._word_vectors

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        return move_rows(weights, fresh, TOKEN_AXES, assets.get("vocabulary", []), self.vocabulary.tokens)

    def frozen(self, paths: Collection[str]) -> Collection[str]:
        if self.settings.model.tune_word_vectors:
            return ()
        if not self.assets["vector_size"]:
            raise InputError("model.tune_word_vectors is off, but there are none. Name them in model.word_vectors.")
        return [WORD_VECTORS.removeprefix("params/")]

    def import_weights(self, tensors: Weights) -> Weights:
        data = self.settings.data
        if data.standardise:
            raise InputError("The original's weights hold no scaler. Use --config=caption_clotho, which has none.")
        if not (data.vocabulary or data.train):
            raise InputError(
                "The original's weights hold no vocabulary. Name the captions that it was built from in data.train, "
                "or a list of its words in data.vocabulary."
            )
        return convert_audiocaption(tensors, self.settings.architecture)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.assets["vocabulary"])

    @cached_property
    def _new_vocabulary(self) -> Vocabulary:
        """The vocabulary of a new run. Words are numbered as in the original, so that its weights and vectors fit."""
        data, known = self.settings.data, Vocabulary(self.inherited_assets.get("vocabulary", []))
        if data.vocabulary:
            return Vocabulary(read_vocabulary(data.vocabulary))
        if known.tokens and self.settings.reinforce.reward:
            return known  # A new word's untrained row would only add noise to the samples.
        # This reads the caption file and not the data set, since `jtrain import` must work without the audio.
        if data.train:
            clips = [clip for file, _ in data.sets("train") for clip in self._read_captions(file)[0]]
        else:
            clips = self.splits.dataset("train").clips
        return known.extended((word for clip in clips for words in clip.captions for word in words), data.min_count)

    @cached_property
    def _word_vectors(self) -> Weights:
        """The pretrained word vectors of a new run, if any. The file may take minutes to read, so it is read once."""
        file = self.settings.model.word_vectors
        return {WORD_VECTORS: read_word_vectors(file, self._new_vocabulary)} if file else {}

    @cached_property
    def _read_captions(self) -> Callable[[str], Captions]:
        """Reads each caption file once, though both the vocabulary and the data set need it."""
        return cache(lambda path: read_captions(path, self.settings.data.language, self.settings.data.quoted))

    @cached_property
    def _front_end(self) -> FrontEnd:
        return FrontEnd(**vars(self.settings.audio), max_seconds=self.settings.data.max_seconds)

    @cached_property
    def _loader(self) -> FeatureLoader:
        return FeatureLoader(self._front_end, self.settings.data.cache_gb, self.settings.data.workers)

    @cached_property
    def _preprocess(self) -> Preprocessor:
        return Preprocessor(self.assets["scaler"], self.settings.architecture.stride)

    @cached_property
    def _reward(self) -> Reward:
        train = self.splits.train
        return Reward(str(self.settings.reinforce.reward), train.dataset.captions(train.rows), self.vocabulary)


RECIPE = CaptionRecipe
