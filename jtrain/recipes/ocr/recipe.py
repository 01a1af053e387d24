"""Text-line recognition: an image of one line in, its text out."""

import collections
import functools
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.recipe import Assets, Batch, Infer, Recipe, Step, Variables, Weights
from jtrain.core.terms import Term, Terms
from jtrain.data.images import encode_png
from jtrain.data.records import Record
from jtrain.data.source import Example, Source
from jtrain.data.text import normalise
from jtrain.data.vocabulary import END, PAD, RESERVED, START, Vocabulary, describe_characters
from jtrain.errors import InputError
from jtrain.nn.decoding import ctc_best_path
from jtrain.nn.losses import ctc_loss, smoothed_cross_entropy
from jtrain.nn.transformer import TransformerSpec
from jtrain.recipes.ocr import figures
from jtrain.recipes.ocr.augment import Augmentation
from jtrain.recipes.ocr.data import Corpus, LineSource, Selection, crowding
from jtrain.recipes.ocr.defaults import DEFAULTS, check_config, decodes_by_ctc, is_compact, strides
from jtrain.recipes.ocr.geometry import Geometry
from jtrain.recipes.ocr.metrics import score_lines
from jtrain.recipes.ocr.model import CompactEncoder, Frames, Recogniser, VietocrEncoder
from jtrain.recipes.ocr.packed import as_records
from jtrain.recipes.ocr.pytorch import convert_vietocr
from jtrain.recipes.ocr.reading import Reading, predict_lines, read_output
from jtrain.runs.folder import RunFolder, write_whole
from jtrain.runs.pictures import Gallery, Picture

logger = logging.getLogger(__name__)

_VALIDATION_BUCKETS = 3
_TOKEN_AXES = {
    "params/embed/embedding": 0,
    "params/output/kernel": 1,
    "params/output/bias": 0,
    "params/encoder/ctc/kernel": 1,
    "params/encoder/ctc/bias": 0,
}


class OcrRecipe(Recipe):
    defaults = DEFAULTS
    metrics: ClassVar[Mapping[str, Literal["min", "max"]]] = {
        "cer": "min",
        "wer": "min",
        "exact": "max",
        "per_char": "max",
    }
    fixed_keys = ("data.vocabulary", "data.height", "data.stretch")

    def __init__(self, config: ConfigDict, assets: Assets | None = None, inherited: Assets | None = None) -> None:
        super().__init__(config, assets, inherited)
        check_config(config)
        self._given = None if config.data.vocabulary is None else _given_vocabulary(config.data.vocabulary)
        self._corpus = Corpus(config, self._given)
        self._stride = strides(config)[1]

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary("".join(self.assets["vocabulary"]))

    @functools.cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.config, self.assets["stretch"])

    def fit_assets(self, inherited: Assets) -> Assets:
        if self._given is not None:
            characters = list(self._given.characters)
        else:
            known = inherited.get("vocabulary", [])
            labels = self._corpus.whole(*self._corpus.splits)[0].texts
            characters = known + Vocabulary("".join(known)).missing_from("".join(labels))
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
                "The first is %s:%d. A larger data.stretch gives them more.",
                *(len(unfit), len(selection.rows), selection.lines.origin, selection.lines.numbers[unfit[0]]),
            )

    def validation_data(self) -> dict[str, Source]:
        selection = self._corpus.validation()
        if selection is None:
            return {}
        if missing := self.vocabulary.missing_from("".join(selection.texts)):
            rows = selection.rows[[bool(self.vocabulary.missing_from(label)) for label in selection.texts]]
            logger.warning(
                "The vocabulary lacks %s, which will count as errors in %d validation lines. The first is %s:%d.",
                *(describe_characters(missing), len(rows), selection.lines.origin, selection.lines.numbers[rows[0]]),
            )
        buckets = min(self.config.data.buckets, _VALIDATION_BUCKETS)
        return {"valid": LineSource(selection, self.geometry, self.vocabulary, buckets, self._stride)}

    def build_model(self) -> Recogniser:
        keys, compact, size = self.config.model, is_compact(self.config), len(self.vocabulary)
        spec = TransformerSpec(
            keys.features, keys.heads, keys.feedforward, keys.dropout, compact, self.dtype, self.config.remat
        )
        stages = tuple(keys.channels), tuple(keys.depths), tuple(map(tuple, keys.pools))
        shared = spec, *stages, keys.encoder_layers, keys.image_dropout
        # Embeddings are multiplied by sqrt(features). VietOCR's start at 1 all the same; ours end up at 1.
        encoder, deviation = (
            (CompactEncoder(*shared, size), keys.features**-0.5) if compact else (VietocrEncoder(*shared), 1)
        )
        return Recogniser(encoder, spec, keys.decoder_layers, size, deviation)

    def init(self, key: PRNGKeyArray) -> Variables:
        images = jnp.zeros((1, self.config.data.height, self._stride, 1 if is_compact(self.config) else 3), jnp.uint8)
        ones = jnp.ones((1, 1), jnp.int32)
        return dict(self.model.init(key, images, ones[0], ones, training=False))

    def loss(self, variables: Variables, batch: Batch, step: Step) -> tuple[Terms, Variables]:
        real, targets, settings = batch["mask"], batch["targets"], self.config.loss
        previous = jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=START)
        (frames, logits), changed = self.model.apply(
            variables,
            batch["image"],
            jnp.where(real, batch["width"], 0),  # A padded row has no columns, which keeps it out of BatchNorm.
            previous,
            training=step.training,
            rngs={"dropout": step.key},
            mutable=["batch_stats"],
        )
        is_token = (targets != PAD) & real[:, None]
        attention = Term.of(smoothed_cross_entropy(logits, targets, settings.label_smoothing, PAD), is_token)
        if frames.ctc_logits is None or not settings.ctc_weight:
            return {"loss": attention}, dict(changed)
        losses, fits = ctc_loss(frames.ctc_logits, frames.mask, targets, is_token & (targets != END), blank_id=PAD)
        tokens = (is_token & fits[:, None]).sum(dtype=jnp.float32)
        ctc = Term(jnp.where(real, losses, 0).sum(), tokens, settings.ctc_weight)
        return {"attention_loss": attention, "ctc_loss": ctc}, dict(changed)

    def infer(self, variables: Variables, batch: Batch) -> dict[str, Array]:
        max_length, beam = self.config.decode.max_length, self.config.decode.beam
        frames = cast(Frames, self.model.apply(variables, batch["image"], batch["width"], method="encode"))
        if frames.ctc_logits is not None and decodes_by_ctc(self.config):
            return ctc_best_path(frames.ctc_logits, frames.mask, max_length, blank_id=PAD, end_id=END)._asdict()
        limits = jnp.full(len(frames.mask), max_length)
        if is_compact(self.config):
            # A short line need not pay for the widest one's cache. Its own width sets its limit, not its bucket's.
            limits, max_length = 2 * frames.mask.sum(1) + 1, min(max_length, 2 * frames.mask.shape[1] + 1)
        limits = jnp.where(batch["mask"], limits, 0)
        decoded: Any = self.model.apply(variables, frames, limits, max_length, beam, method="spell")
        return decoded._asdict()

    def score(self, source: Source, outputs: Mapping[int, Example]) -> dict[str, float]:
        readings = self._read(outputs)
        if truncated := sum(reading.truncated for reading in readings.values()):
            logger.info("%d of %d predictions were truncated at their length limit.", truncated, len(readings))
        labels = [cast(LineSource, source).texts[index] for index in readings]
        return score_lines(labels, [reading.text for reading in readings.values()])

    def figures(self, source: Source, outputs: Mapping[int, Example]) -> list[Gallery]:
        return figures.draw_results(cast(LineSource, source), self._read(outputs))

    def _read(self, outputs: Mapping[int, Example]) -> dict[int, Reading]:
        return {index: read_output(output, self.vocabulary) for index, output in outputs.items()}

    def picture(self, example: Example) -> Picture:
        return figures.draw_example(example, self.vocabulary)

    def predict(self, inputs: Iterable[Any], infer: Infer) -> Iterator[dict[str, Any]]:
        return predict_lines(inputs, infer, self.geometry, self.vocabulary, self.config.data.squeeze)

    def sample_input(self, folder: RunFolder) -> str:
        selection = self._corpus.validation() or self._corpus.training()
        write_whole(folder.path / "sample.png", encode_png(selection.lines.image(selection.rows[0])))
        return os.path.join(str(folder), "sample.png")

    def records(self) -> dict[str, Iterable[Record]]:
        splits = zip(self._corpus.splits, self._corpus.whole(*self._corpus.splits), strict=True)
        return {split: as_records(selection.lines, selection.rows) for split, selection in splits}

    def import_weights(self, tensors: Weights) -> Weights:
        if is_compact(self.config):
            raise InputError("The compact model has no PyTorch original. VietOCR's weights need --config=ocr_vietocr.")
        if self._given is None:
            raise InputError(
                "VietOCR's weights hold no vocabulary. Set data.vocabulary to the one they were trained with."
            )
        return convert_vietocr(tensors, self.config.model.depths, len(self._given))

    def adapt_weights(self, weights: Weights, assets: Assets, fresh: Weights) -> Weights:
        """Move each character's rows to its new id."""
        old = Vocabulary("".join(assets.get("vocabulary", [])))
        shared = "".join(sorted(set(old.characters) & set(self.vocabulary.characters)))
        old_ids, new_ids = ([*range(RESERVED), *vocabulary.encode(shared)] for vocabulary in (old, self.vocabulary))
        adapted = dict(weights)
        for path, axis in _TOKEN_AXES.items():
            if path not in weights or path not in fresh:
                continue
            given, rows = np.moveaxis(weights[path], axis, 0), np.moveaxis(fresh[path], axis, 0).copy()
            if given.shape[1:] == rows.shape[1:]:
                rows[new_ids] = given[old_ids]
                adapted[path] = np.moveaxis(rows, 0, axis)
        return adapted


def _given_vocabulary(characters: str) -> Vocabulary:
    characters = normalise(characters)
    if repeated := [character for character, count in collections.Counter(characters).items() if count > 1]:
        raise InputError(f"data.vocabulary lists {describe_characters(repeated)} more than once.")
    return Vocabulary(characters)


RECIPE = OcrRecipe
