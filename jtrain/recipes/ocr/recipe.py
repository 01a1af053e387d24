"""Text-line recognition: an image of one line in, its text out."""

import collections
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.recipe import Assets, Batch, Infer, Recipe, Step, Variables, Weights
from jtrain.core.terms import Term, Terms
from jtrain.core.weights import move_token_rows
from jtrain.data.images import encode_png
from jtrain.data.records import Record
from jtrain.data.source import Example, Source
from jtrain.data.text import normalise
from jtrain.data.vocabulary import END, PAD, RESERVED, START, UNKNOWN, Vocabulary, describe_characters
from jtrain.errors import InputError
from jtrain.nn import ctc, decoding
from jtrain.nn.losses import smoothed_cross_entropy
from jtrain.recipes.ocr import figures, metrics, programs, vietocr_yaml
from jtrain.recipes.ocr.augment import Augmentation
from jtrain.recipes.ocr.corpus import Corpus, Selection
from jtrain.recipes.ocr.data import LineSource, crowding
from jtrain.recipes.ocr.defaults import DEFAULTS, check_config, has_ctc, is_compact, strides
from jtrain.recipes.ocr.geometry import Geometry, crop_of
from jtrain.recipes.ocr.model import Recogniser, build_recogniser
from jtrain.recipes.ocr.packed import as_records
from jtrain.recipes.ocr.pytorch import TOKEN_AXES, convert_vietocr
from jtrain.recipes.ocr.reading import Reader, Reading, read_output
from jtrain.recipes.ocr.search import search
from jtrain.runs.folder import RunFolder
from jtrain.runs.pictures import Gallery, Picture

logger = logging.getLogger(__name__)

_VALIDATION_BUCKETS = 3


class OcrRecipe(Recipe):
    model: Recogniser
    defaults = DEFAULTS
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {
        "cer": "min",
        "wer": "min",
        "exact": "max",
        "per_char": "max",
    }
    fixed_keys = ("data.vocabulary", "data.height", "data.stretch", "data.right_to_left")
    path_keys = ("data.fonts", "data.corpus")

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        super().__init__(config, assets, inherited)
        check_config(config)
        self._given = None if config.data.vocabulary is None else _given_vocabulary(config.data.vocabulary)
        self._corpus = Corpus(config, self._given)
        self._stride = strides(config)[1]

    @classmethod
    def translate_config(cls, file: str, content: Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict | None:
        return vietocr_yaml.translate(file, content, overrides)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary("".join(self.assets["vocabulary"]))

    @functools.cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.config, self.assets["stretch"])

    def fit_assets(self, inherited: Assets) -> Assets:
        if self._given is not None:
            characters = list(self._given.tokens)
        else:
            known = inherited.get("vocabulary", [])
            characters = known + Vocabulary("".join(known)).missing_from("".join(self._corpus.labels()))
        # A warm start must see lines at the scale that its weights know.
        stretch = self.config.data.stretch or inherited.get("stretch") or self._fit_stretch()
        return {"vocabulary": characters, "stretch": stretch}

    def _fit_stretch(self) -> float:
        """Prediction has no label to size a line by, so all lines are stretched alike: enough for 99% of them."""
        if not is_compact(self.config):
            return 1.0
        needed = crowding(self._corpus.training(), Geometry.of(self.config), self._stride)
        enough = math.ceil(4 * np.quantile(needed, 0.99, method="lower")) / 4
        stretch = min(max(enough, 1.0), 4.0)
        if stretch > 1:
            logger.info(
                "%d of %d training lines have too few frames for CTC at their own width. Lines are stretched %g times.",
                *((needed > 1).sum(), len(needed), stretch),
            )
        return stretch

    def training_data(self) -> LineSource:
        selection, augmentation = self._corpus.training(), Augmentation(**self.config.augment)
        if is_compact(self.config):
            self._warn_of_crowded_lines(selection)
        buckets = self.config.data.buckets
        return LineSource(selection, self.geometry, self.vocabulary, buckets, self._stride, augmentation)

    def _warn_of_crowded_lines(self, selection: Selection) -> None:
        unfit = selection.rows[crowding(selection, self.geometry, self._stride) > 1]
        if len(unfit):
            logger.warning(
                "%d of %d training lines have too few frames for CTC, and train the attention decoder alone. "
                "The first is %s. A larger data.stretch gives them more.",
                *(len(unfit), len(selection.rows), selection.lines.place(unfit[0])),
            )

    def validation_data(self) -> dict[str, Source]:
        selection = self._corpus.validation()
        if selection is None:
            return {}
        if missing := self.vocabulary.missing_from("".join(selection.texts)):
            rows = selection.rows[[bool(self.vocabulary.missing_from(label)) for label in selection.texts]]
            logger.warning(
                "The vocabulary lacks %s, which will count as errors in %d validation lines. The first is %s.",
                *(describe_characters(missing), len(rows), selection.lines.place(rows[0])),
            )
        buckets = min(self.config.data.buckets, _VALIDATION_BUCKETS)
        return {"valid": LineSource(selection, self.geometry, self.vocabulary, buckets, self._stride)}

    def build_model(self) -> Recogniser:
        return build_recogniser(self.config, len(self.vocabulary))

    def init(self, key: PRNGKeyArray) -> Variables:
        images = jnp.zeros((1, self.config.data.height, self._stride, 1 if is_compact(self.config) else 3), jnp.uint8)
        ones = jnp.ones((1, 1), jnp.int32)
        return dict(self.model.init(key, images, ones[0], ones, training=False))

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        real, targets, settings = batch["mask"], batch["targets"], self.config.loss
        apply: Any = functools.partial(self.model.apply, variables, training=step.training, rngs={"dropout": step.key})
        widths = jnp.where(real, batch["width"], 0)  # A padded row has no columns, which keeps it out of BatchNorm.
        frames, changed = apply(batch["image"], widths, method="encode", mutable=["batch_stats"])
        is_token = (targets != PAD) & real[:, None]
        terms, centres = {}, None
        if has_ctc(self.config):
            aligned = ctc.align(frames.ctc_logits, frames.mask, targets, is_token & (targets != END), blank_id=PAD)
            tokens = (is_token & aligned.fits[:, None]).sum(dtype=jnp.float32)
            terms["ctc_loss"] = Term(jnp.where(real, aligned.losses, 0).sum(), tokens, settings.ctc_weight)
            if self.config.model.guided:
                emissions = ctc.Emissions.of(jax.lax.stop_gradient(frames.ctc_logits), frames.mask, PAD)
                centres = emissions.next_frames(aligned.prefixes)
        logits = apply(frames, self._decoder_inputs(targets, step), centres, method="follow")
        attention = Term.of(smoothed_cross_entropy(logits, targets, settings.label_smoothing, PAD), is_token)
        return {"attention_loss" if terms else "loss": attention} | terms, dict(changed)

    def _decoder_inputs(self, targets: Int[Array, "b t"], step: Step) -> Int[Array, "b t"]:
        previous = decoding.previous_tokens(targets, START)
        if not (step.training and self.config.loss.input_noise):
            return previous
        hidden = jax.random.bernoulli(step.key, self.config.loss.input_noise, previous.shape)
        return jnp.where(hidden & (previous >= RESERVED), UNKNOWN, previous)

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        model = self.model.bind(variables)
        frames = model.encode(batch["image"], batch["width"], training=False)
        return search(model, frames, batch["mask"], self.config)._asdict()

    def score(self, source: Source, outputs: Mapping[int, Example]) -> dict[str, float]:
        readings = self._read(outputs)
        if truncated := sum(reading.truncated for reading in readings.values()):
            logger.info("%d of %d predictions were truncated at their length limit.", truncated, len(readings))
        labels = [cast(LineSource, source).texts[index] for index in readings]
        return metrics.score_lines(labels, [reading.text for reading in readings.values()])

    def results(self, source: Source, outputs: Mapping[int, Example]) -> Iterator[dict[str, Any]]:
        lines = cast(LineSource, source)
        for index, reading in self._read(outputs).items():
            label = lines.texts[index]
            about = {"input": lines.lines.names[lines.rows[index]], "label": label}
            yield about | reading._asdict() | metrics.judge(label, reading)._asdict()

    def figures(self, source: Source, outputs: Mapping[int, Example]) -> list[Gallery]:
        return figures.draw_results(cast(LineSource, source), self._read(outputs))

    def _read(self, outputs: Mapping[int, Example]) -> dict[int, Reading]:
        return {index: read_output(output, self.vocabulary) for index, output in outputs.items()}

    def picture(self, example: Example) -> Picture:
        return figures.draw_example(example, self.vocabulary)

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        return Reader(self.geometry, crop_of(self.config), self.config.data.squeeze, self.vocabulary).predict(
            inputs, infer
        )

    def sample_input(self, folder: RunFolder) -> str:
        selection = self._corpus.validation() or self._corpus.training()
        return folder.write("sample.png", encode_png(selection.lines.image(selection.rows[0])))

    def records(self) -> dict[str, Iterable[Record]]:
        splits = zip(self._corpus.splits, self._corpus.whole(*self._corpus.splits), strict=True)
        return {split: as_records(selection.lines, selection.rows) for split, selection in splits}

    def programs(self, weights: Weights) -> Iterator[tuple[str, bytes]]:
        return programs.build(self.model, weights, self.config)

    def import_weights(self, tensors: Weights) -> Weights:
        if is_compact(self.config):
            raise InputError("The compact model has no PyTorch original. VietOCR's weights need --config=ocr_vietocr.")
        if self._given is None:
            raise InputError(
                "VietOCR's weights hold no vocabulary. Set data.vocabulary to the one they were trained with."
            )
        return convert_vietocr(tensors, self.config, len(self._given))

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        return move_token_rows(weights, fresh, TOKEN_AXES, Vocabulary(assets.get("vocabulary", [])), self.vocabulary)


def _given_vocabulary(characters: str) -> Vocabulary:
    # Composing would merge or reorder marks that are listed in their own right, and so shift the ids of trained
    # weights. Letters that were merely typed decomposed show themselves by repeating their bases.
    if len(set(characters)) < len(characters):
        characters = normalise(characters)
    if repeated := [character for character, count in collections.Counter(characters).items() if count > 1]:
        raise InputError(f"data.vocabulary lists {describe_characters(repeated)} more than once.")
    return Vocabulary(characters)


RECIPE = OcrRecipe
