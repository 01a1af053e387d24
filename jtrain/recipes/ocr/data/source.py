"""Turns a split's lines into padded examples, and checks that they are wide enough for CTC."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from jtrain.data.image_cache import Pixels
from jtrain.data.pipeline.buckets import fit_buckets, round_up
from jtrain.data.source import Example
from jtrain.data.splits import Split, SplitSource
from jtrain.data.vocabulary import END
from jtrain.errors import LostInputError
from jtrain.recipes.ocr.config import OcrConfig
from jtrain.recipes.ocr.data.dataset import LineDataset
from jtrain.recipes.ocr.data.packing import WIDTH_MULTIPLE, choose_packing
from jtrain.recipes.ocr.data.preprocess import Preprocessor, as_example
from jtrain.recipes.ocr.data.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Each bucket costs a compilation, so small sets and sets that are only scored get few. The compact model decodes a
# line so quickly that a bucket must hold more, unless it searches with a beam.
_LINES_PER_BUCKET, _HYPOTHESES_PER_COMPACT_BUCKET = 256, 1024
_LINES_PER_PPOCR_BUCKET = 48
"""Its columns cost so much that padding them soon outweighs a compilation."""
_MAX_EVAL_BUCKETS = 3
# A narrowed line keeps so many frames for each character: usually, and in all but the densest lines.
_USUAL_FRAMES, _FEWEST_FRAMES = 2.75, 1.5
# How many characters fine-tuning sees: so many, and so many passes over the real labels, up to a limit.
_LENGTH, _PPOCR_LENGTH = (120_000, 14, 10_000_000), (12_000, 4, 2_000_000)


class LineSource(SplitSource[LineDataset]):
    """Lines in a few buckets by width. An example has `image`, its unpadded `width`, and `targets`.

    Targets end with the end token, and are padded to the longest in their bucket. The compact model's training
    lines are usually packed instead.
    """

    def __init__(self, split: Split[LineDataset], preprocessor: Preprocessor, tokenizer: Tokenizer) -> None:
        super().__init__(split)
        self.texts, self.preprocessor, self.tokenizer = self.dataset.labels(self.rows), preprocessor, tokenizer
        config, widths = preprocessor.config, preprocessor.widths(self.dataset.scan.sizes[self.rows])
        usual = 1 + len(widths) // _LINES_PER_BUCKET
        if config.model.is_ppocr:
            usual = 1 + len(widths) // _LINES_PER_PPOCR_BUCKET
        if split.name != "train":
            if config.model.is_compact:
                usual = 1 + len(widths) * config.decode.beam // _HYPOTHESES_PER_COMPACT_BUCKET
            usual = min(usual, _MAX_EVAL_BUCKETS)
        elif config.model.has_ctc_layer and len(narrow := self.rows[_ctc_width_ratios(split, preprocessor) > 1]):
            logger.warning(
                "%d of %d training lines have too few frames for CTC, and are left out of its loss. "
                "The first is %s. A larger data.stretch gives them more.",
                *(len(narrow), len(self), self.dataset.place(narrow[0])),
            )
        self._loader = preprocessor.loader()
        lengths = np.array([len(label) + 1 for label in self.texts])
        self._frames = _ctc_frames(self.texts)
        may_pack = split.name == "train" and config.model.is_compact and usual > 1
        if may_pack and (packing := choose_packing(widths, lengths, config, split.place)):
            self.packing, self._max_widths, self._lengths = packing, packing.max_widths, lengths
            self._buckets = np.zeros(len(widths), int)
            return
        limits = fit_buckets(widths, usual, config.data.buckets, WIDTH_MULTIPLE, split.place)
        self._buckets = np.searchsorted(limits, widths)
        longest = np.array([round_up(lengths[self._buckets == bucket].max(), 4) for bucket in range(len(limits))])
        self._max_widths, self._lengths = limits[self._buckets], longest[self._buckets]

    def buckets(self) -> Int[np.ndarray, " n"]:
        return self._buckets

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        return self.read_batch([index], [rng])[0]

    def read_batch(self, indices: Sequence[int], rngs: Sequence[np.random.Generator | None]) -> list[Example]:
        lines = self.dataset.pixels(self.rows[list(indices)].tolist(), self._loader)
        return list(map(self._to_example, indices, lines, rngs))

    def _to_example(self, index: int, line: Pixels, rng: np.random.Generator | None) -> Example:
        label, max_width, config = self.texts[index], int(self._max_widths[index]), self.preprocessor.config
        if (width := line.shape[1]) > max_width:
            raise LostInputError(f"{self.dataset.place(self.rows[index])}: the image has changed since the run began.")
        if rng is not None:
            from jtrain.recipes.ocr.data.augment import augment  # Only training needs OpenCV.

            # Augmentation may not make a line too narrow for CTC, or too wide for its bucket or row.
            narrowest = min(width, max(int(self._frames[index]) * config.model.stride_x, config.data.min_width))
            line = augment(line, config.augment, range(narrowest, max_width + 1), rng)
        targets = np.zeros(self._lengths[index], np.int32)
        targets[: len(label) + 1] = [*self.tokenizer.encode(label), END]
        return as_example(line, max_width) | {"targets": targets}


def fit_stretch(split: Split[LineDataset], config: OcrConfig) -> float:
    """Return the factor, from 1 to 4, that makes 99% of the lines wide enough for CTC.

    All lines are stretched by the same factor, because prediction has no label to size a line by.
    """
    ratios = _ctc_width_ratios(split, Preprocessor(config))
    stretch = min(max(math.ceil(4 * np.quantile(ratios, 0.99, method="lower")) / 4, 1.0), 4.0)
    if stretch > 1:
        logger.info(
            "%d of %d training lines have too few frames for CTC at their own width. Lines are stretched %g times.",
            *((ratios > 1).sum(), len(ratios), stretch),
        )
    return stretch


def fit_narrowing(split: Split[LineDataset], config: OcrConfig) -> float:
    """Return a factor from 0.5 to 1 for the width of normalised lines, whose larger letters would only cost time."""
    ratios = _ctc_width_ratios(split, Preprocessor(config))
    least = max(0.5, config.model.stride_x / config.data.min_width)
    wanted = max(_USUAL_FRAMES * np.median(ratios), _FEWEST_FRAMES * np.quantile(ratios, 0.99), least)
    return min(math.ceil(8 * wanted) / 8, 1.0)


def fit_steps(real: Sequence[str], mixed: Sequence[str], config: OcrConfig) -> int:
    """Return the length of a fine-tuning run, given the labels of the real lines and of all that it trains on.

    It is counted in characters, since a step's time follows them, and lines differ tenfold in length. A label
    that recurs counts once.
    """
    base, passes, most = _PPOCR_LENGTH if config.model.is_ppocr else _LENGTH
    characters = min(base + passes * sum(map(len, set(real))), most)
    per_step = config.examples_per_update * np.mean([len(label) + 1 for label in mixed])
    return math.ceil(characters / per_step / 50) * 50


def _ctc_frames(labels: Sequence[str]) -> Int[np.ndarray, " n"]:
    """CTC needs a frame for each character, and a blank one between repeated characters."""
    lengths = np.fromiter(map(len, labels), int, len(labels))
    codes = np.frombuffer("".join(labels).encode("utf-32-le", "surrogatepass"), np.uint32)
    repeats = np.flatnonzero(codes[1:] == codes[:-1]) + 1
    ends = lengths.cumsum()
    within_labels = repeats[~np.isin(repeats, ends)]
    return lengths + np.bincount(ends.searchsorted(within_labels), minlength=len(labels))


def _ctc_width_ratios(split: Split[LineDataset], preprocessor: Preprocessor) -> Float[np.ndarray, " n"]:
    """Divide the width that CTC needs for each line by the width that it has. Above 1, the label does not fit."""
    frames = _ctc_frames(split.dataset.labels(split.rows))
    return frames * preprocessor.config.model.stride_x / preprocessor.widths(split.dataset.scan.sizes[split.rows])
