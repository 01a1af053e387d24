"""Audio captioning: a clip in, a sentence out."""

import functools
import io
import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
import soundfile
from jax import Array
from jaxtyping import Float, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.recipe import Assets, Batch, Infer, Recipe, Step, Variables, Weights
from jtrain.core.terms import Terms
from jtrain.core.weights import check_fit, move_token_rows
from jtrain.data.source import Example, Source
from jtrain.data.vocabulary import END, Vocabulary
from jtrain.data.word_vectors import read_word_vectors
from jtrain.errors import InputError
from jtrain.recipes.caption import figures, losses, metrics, prediction, spice, words
from jtrain.recipes.caption.data import ClipSource, Framing, SpecAugment
from jtrain.recipes.caption.defaults import DEFAULTS, check_config, model_settings
from jtrain.recipes.caption.demo import DemoSound
from jtrain.recipes.caption.features import Features, Scaler
from jtrain.recipes.caption.frontend import FrontEnd
from jtrain.recipes.caption.model import TOKEN_AXES, WORD_VECTORS, Captioner, build_captioner
from jtrain.recipes.caption.pytorch import convert_audiocaption
from jtrain.recipes.caption.rewards import Reward
from jtrain.recipes.caption.sets import ClipSets
from jtrain.recipes.caption.sounds import SoundFile
from jtrain.recipes.caption.writing import Writer
from jtrain.runs.folder import RunFolder
from jtrain.runs.pictures import Gallery, Picture

logger = logging.getLogger(__name__)

_SCORES = ("cider", "bleu_1", "bleu_2", "bleu_3", "bleu_4", "rouge_l", "token_accuracy", "spice", "spider")
_VALIDATION_BUCKETS = 2


class CaptionRecipe(Recipe):
    model: Captioner
    defaults = DEFAULTS
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {"wer": "min", **dict.fromkeys(_SCORES, "max")}
    fixed_keys = ("data.language", "data.vocabulary", "data.min_count", "data.standardise")
    path_keys = ("data.audio",)
    validation_path_keys = ("data.valid_audio",)

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        super().__init__(config, assets, inherited)
        check_config(config)
        self._features = Features(FrontEnd(**config.audio, max_seconds=config.data.max_seconds))
        self._sets = ClipSets(config.data, self._features)
        self._stride = math.prod(down for down, _ in model_settings(config).pools)
        self._word_vectors: Float[np.ndarray, "words d"] | None = None

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.assets["vocabulary"])

    @functools.cached_property
    def _framing(self) -> Framing:
        return Framing(self.assets["scaler"] and Scaler(**self.assets["scaler"]), self._stride)

    @functools.cached_property
    def _reward(self) -> Reward:
        return Reward(self.config.reinforce.reward, self._sets.training().clips, self.vocabulary)

    def fit_assets(self, inherited: Assets) -> Assets:
        config, scaler = self.config, inherited.get("scaler")
        hearing = {f"audio.{key}": value for key, value in config.audio.items()}
        hearing["data.standardise"] = config.data.standardise
        if changes := [
            f"--config.{key}={value}" for key, value in inherited.get("hearing", {}).items() if hearing[key] != value
        ]:
            raise InputError(f"The weights of {config.init_from} know other features. Pass {' '.join(changes)}.")
        vocabulary, vector_size = self._fit_vocabulary(inherited.get("vocabulary", [])), inherited.get("vector_size")
        if config.model.word_vectors:
            self._word_vectors = read_word_vectors(config.model.word_vectors, vocabulary)
            vector_size = self._word_vectors.shape[1]
        if config.data.standardise and not scaler:
            scaler = Scaler.fit(self._sets.training().scan)._asdict()
        return {"vocabulary": list(vocabulary.tokens), "vector_size": vector_size, "scaler": scaler, "hearing": hearing}

    def _fit_vocabulary(self, known: list[str]) -> Vocabulary:
        """Words are numbered as the original numbers them, so that its weights and word vectors fit."""
        data = self.config.data
        if data.vocabulary:
            return Vocabulary(words.read_vocabulary(data.vocabulary))
        if known and self.config.reinforce.reward:
            return Vocabulary(known)  # A new word's untrained row would only add noise to the samples.
        written = (word for clip in self._sets.captioned() for text in clip.captions for word in text)
        return Vocabulary(known).extended(written, data.min_count)

    def training_data(self) -> ClipSource:
        config = self.config
        reference_words = self._reward.words if config.reinforce.reward else None
        settings = self._features, self._framing, self.vocabulary, config.data.buckets
        return ClipSource(self._sets.training(), *settings, SpecAugment(**config.augment), reference_words)

    def validation_data(self) -> dict[str, Source]:
        if self.config.metrics.spice:
            spice.check_installed()
        if (clips := self._sets.validation()) is None:
            return {}
        buckets = min(self.config.data.buckets, _VALIDATION_BUCKETS)
        return {"valid": ClipSource(clips, self._features, self._framing, self.vocabulary, buckets)}

    def build_model(self) -> Captioner:
        return build_captioner(self.config, len(self.vocabulary), self.assets["vector_size"])

    def init(self, key: PRNGKeyArray) -> Variables:
        ones = jnp.ones((1, 1), jnp.int32)
        variables = dict(self.model.init(key, jnp.zeros((1, self._stride, self.config.audio.mels)), ones[0], ones))
        if self._word_vectors is not None:
            variables["params"]["embed"]["embedding"] = jnp.asarray(self._word_vectors)
        return variables

    def pretrained(self) -> None:
        if self.config.reinforce.reward:
            raise InputError(
                "Self-critical training starts from a trained model. Train one by cross-entropy first, as in "
                "`jtrain train --config=caption`, and name its run, as in --config.init_from=runs/caption-demo."
            )

    def frozen(self, paths: Collection[str]) -> Collection[str]:
        if not (self.config.model.tune_word_vectors or self.assets["vector_size"]):
            raise InputError("model.tune_word_vectors is off, but there are none. Name them in model.word_vectors.")
        return () if self.config.model.tune_word_vectors else (WORD_VECTORS,)

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        dropout_key, sampling_key = jax.random.split(step.key)
        writer = Writer(self.model, variables, dropout_key if step.training else None)
        # A padded row has no frames, which keeps it out of BatchNorm.
        heard, changed = writer.encode(batch["frames"], jnp.where(batch["mask"], batch["length"], 0))
        if step.training and self.config.reinforce.reward:
            temperature = self.config.reinforce.temperature
            return losses.self_critical(writer, heard, batch, sampling_key, self._reward, temperature), changed
        step = Step(step.training, sampling_key, step.number, step.progress)
        return losses.cross_entropy(writer, heard, batch, step, self.config.loss), changed

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        writer, decode = Writer(self.model, variables), self.config.decode
        heard, _ = writer.encode(batch["frames"], jnp.where(batch["mask"], batch["length"], 0))
        written = writer.search(heard, batch["mask"], decode.max_length, decode.beam)
        _, attention = writer.follow(heard, written.tokens)
        return written._asdict() | ({} if attention is None else {"attention": attention.astype(jnp.float32)})

    def score(self, source: Source, outputs: Mapping[int, Example]) -> dict[str, float]:
        candidates = [prediction.read_words(output, self.vocabulary) for output in outputs.values()]
        references = [cast(ClipSource, source).clips[index].captions for index in outputs]
        if len(outputs) == 1:
            logger.warning(
                "cider is undefined on one clip: it weighs a phrase by how few of the clips have it, so every phrase "
                "would weigh 0. Validate on more clips, or go by bleu_4 or rouge_l."
            )
        scores = metrics.score_captions(candidates, references)
        if self.config.metrics.spice:
            each = spice.score_spice([*map(" ".join, candidates)], [[*map(" ".join, texts)] for texts in references])
            scores |= {"spice": float(np.mean(each)), "spider": (scores["cider"] + float(np.mean(each))) / 2}
        return scores

    def results(self, source: Source, outputs: Mapping[int, Example]) -> Iterator[dict[str, Any]]:
        clips, language = cast(ClipSource, source).clips, self.config.data.language
        cider = metrics.Cider([clips[index].captions for index in outputs])
        for index, output in outputs.items():
            score = cider.score(prediction.read_words(output, self.vocabulary), clips[index].captions)
            about = {
                "input": clips[index].name,
                "labels": [words.join_words(x, language) for x in clips[index].captions],
            }
            yield (
                about
                | prediction.describe(output, self.vocabulary, language)
                | {"cider": score if len(outputs) > 1 else None}
            )

    def figures(self, source: Source, outputs: Mapping[int, Example]) -> list[Gallery]:
        language = self.config.data.language
        return figures.draw_results(cast(ClipSource, source), outputs, self.vocabulary, language, self._stride)

    def picture(self, example: Example) -> Picture:
        ids = example["targets"].tolist()
        caption = self.vocabulary.spell(ids[: ids.index(END)], words.RESERVED_WORDS)
        return figures.draw_example(example, words.join_words(caption, self.config.data.language))

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        data, submission = self.config.data, self.config.predict.submission
        rows = (
            {"input": name}
            | (
                {"error": output}
                if isinstance(output, str)
                else prediction.describe(output, self.vocabulary, data.language)
            )
            for name, output in prediction.hear(inputs, infer, self._features.front_end, self._framing, data.root)
        )
        return prediction.write_submission(rows, submission) if submission else rows

    def sample_input(self, folder: RunFolder) -> str:
        if self.config.data.train:
            sound = self._sets.training().sounds[0]
            return sound.path if isinstance(sound, SoundFile) else self.config.data.audio
        rate = self.config.audio.rate
        soundfile.write(content := io.BytesIO(), DemoSound("valid", 0).samples(rate), rate, format="WAV")
        return folder.write("sample.wav", content.getvalue())

    def import_weights(self, tensors: Weights) -> Weights:
        data = self.config.data
        if data.standardise:
            raise InputError("The original's weights hold no scaler. Use --config=caption_clotho, which has none.")
        if not (data.vocabulary or data.train):
            raise InputError(
                "The original's weights hold no vocabulary. Name the captions that it was built from in data.train, "
                "or a list of its words in data.vocabulary."
            )
        return convert_audiocaption(tensors, self.config)

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        weights = move_token_rows(weights, fresh, TOKEN_AXES, Vocabulary(assets.get("vocabulary", [])), self.vocabulary)
        if self.config.reinforce.reward:
            check_fit(weights, fresh, self.config.init_from, "Set the model keys to those that it was trained with.")
        return weights


RECIPE = CaptionRecipe
