"""From a config to checked training and validation lines, and from those to examples."""

import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from jtrain.data import records
from jtrain.data.buckets import choose_boundaries, round_up
from jtrain.data.problems import Problem, report_problems
from jtrain.data.source import Example, Source
from jtrain.data.vocabulary import END, Vocabulary, describe_characters
from jtrain.errors import InputError
from jtrain.recipes.ocr.augment import Augmentation
from jtrain.recipes.ocr.demo import DemoLines
from jtrain.recipes.ocr.geometry import Geometry, as_example
from jtrain.recipes.ocr.lines import AnnotatedLines, Lines
from jtrain.recipes.ocr.packed import PackedLines

logger = logging.getLogger(__name__)

MAX_LABEL_LENGTH = 1000
MOST_SET_ASIDE = 5000
_WIDTH_MULTIPLE = 16
_LINES_WORTH_A_BUCKET = 256


@dataclasses.dataclass(frozen=True)
class Selection:
    """Some rows of a set of lines."""

    lines: Lines
    rows: Int[np.ndarray, " n"]

    @functools.cached_property
    def texts(self) -> list[str]:
        return [self.lines.texts[row] for row in self.rows.tolist()]

    @property
    def sizes(self) -> Int[np.ndarray, "n 2"]:
        return self.lines.sizes[self.rows]


class Corpus:
    """The lines that a config names. A file is read when first needed, so `eval` works without the training data."""

    def __init__(self, config: ConfigDict, given: Vocabulary | None) -> None:
        self._config, self._data, self._given = config, config.data, given
        self._read: dict[str, Selection] = {}

    def whole(self, *splits: str) -> list[Selection]:
        """Return the good rows of `train` or `valid`, after reporting the bad rows of all these splits together."""
        opened = {split: self._open(split) for split in splits if split not in self._read}
        problems = {split: list(self._problems(lines, split)) for split, lines in opened.items()}
        report_problems([*itertools.chain(*problems.values())], self._data.skip_bad_rows)
        for split, lines in opened.items():
            rows = np.flatnonzero(~np.isin(lines.numbers, [problem.line for problem in problems[split]]))
            if not len(rows):
                raise InputError(f"{lines.origin} has no usable row. Are its paths relative to it, or to data.root?")
            if split == "train" and not any(lines.texts):
                raise InputError(f"{lines.origin} has no text in any row, so there is nothing to learn.")
            self._read[split] = Selection(lines, rows)
        return [self._read[split] for split in splits]

    @property
    def splits(self) -> tuple[str, ...]:
        return ("train", "valid") if self._data.valid or not self._data.train else ("train",)

    def training(self) -> Selection:
        whole = self.whole(*self.splits)[0]
        return whole if "valid" in self.splits else Selection(whole.lines, np.setdiff1d(whole.rows, self._set_aside))

    def validation(self) -> Selection | None:
        if "valid" in self.splits:
            if not self._data.valid and "train" not in self._read:
                logger.info("data.valid is not set, so these scores are on built-in demo data.")
            return self.whole("valid")[0]
        return Selection(self.whole("train")[0].lines, self._set_aside) if len(self._set_aside) else None

    @functools.cached_property
    def _set_aside(self) -> Int[np.ndarray, " n"]:
        """Chosen by the images' checksums: the same for any seed or row order, and copies stay on one side."""
        (whole,) = self.whole("train")
        checksums = whole.lines.checksums[whole.rows]
        distinct = np.unique(checksums)
        share = self._data.valid_share
        count = min(max(round(share * len(distinct)), int(share > 0)), len(distinct) - 1, MOST_SET_ASIDE)
        rows = whole.rows[checksums < distinct[count]]
        if len(rows):
            logger.info("data.valid is not set, so %d of the %d lines are set aside for it.", len(rows), len(checksums))
        return rows

    def _open(self, split: str) -> Lines:
        address = self._data[split]
        if address is None:
            return DemoLines(split, self._data.demo_lines)
        if address.startswith(records.PREFIX):
            return PackedLines(address, self._data.root)
        return AnnotatedLines(address, self._data.root, self._data.quoted)

    def _problems(self, lines: Lines, split: str) -> Iterator[Problem]:
        yield from lines.problems
        geometry = Geometry.of(self._config)
        widths = geometry.natural_widths(lines.sizes)
        too_wide = np.flatnonzero(widths > geometry.max_width).tolist()
        if not self._data.squeeze:
            yield from (lines.problem(row, f"{lines.names[row]} {geometry.too_wide(widths[row])}") for row in too_wide)
        elif len(too_wide):
            logger.warning(
                "%d lines of %s are squeezed to %d px, the first at line %d. Raise data.max_width to spare them.",
                *(len(too_wide), lines.origin, geometry.max_width, lines.numbers[too_wide[0]]),
            )
        for row, label in enumerate(lines.texts):
            if len(label) > MAX_LABEL_LENGTH:
                yield lines.problem(row, f"the text has {len(label):,} characters; the limit is {MAX_LABEL_LENGTH:,}")
            elif split == "train" and self._given and (missing := self._given.missing_from(label)):
                yield lines.problem(row, f"data.vocabulary lacks {describe_characters(missing)}")


class LineSource(Source):
    """Lines in a few buckets of width. A bucket's labels are padded to its longest."""

    def __init__(
        self,
        selection: Selection,
        geometry: Geometry,
        vocabulary: Vocabulary,
        most_buckets: int,
        stride: int,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.lines, self.rows, self.texts = selection.lines, selection.rows, selection.texts
        self.geometry, self._vocabulary, self._stride, self._augmentation = geometry, vocabulary, stride, augmentation
        widths = geometry.widths(selection.sizes)
        most_buckets = min(most_buckets, 1 + len(widths) // _LINES_WORTH_A_BUCKET)
        self._widths = choose_boundaries(widths, most_buckets, _WIDTH_MULTIPLE).tolist()
        self._buckets = np.searchsorted(self._widths, widths)
        lengths = np.array([len(label) + 1 for label in self.texts])
        self._lengths = [round_up(lengths[self._buckets == bucket].max(), 4) for bucket in range(len(self._widths))]

    def __len__(self) -> int:
        return len(self.rows)

    def buckets(self) -> Int[np.ndarray, " n"]:
        return self._buckets

    def fingerprint(self) -> str:
        digest = hashlib.sha256(
            "\n".join(self.texts).encode() + self.lines.checksums[self.rows].astype("<u4").tobytes()
        )
        return f"{len(self)} lines with checksum {digest.hexdigest()[:12]}"

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        label, bucket = self.texts[index], self._buckets[index]
        line = self.geometry.resize(self.lines.image(self.rows[index]))
        if line.width > self._widths[bucket]:
            raise InputError(f"{self.lines.problem(self.rows[index], 'the image has changed since the run began')}.")
        if rng is not None and self._augmentation is not None:
            narrowest = min(line.width, max(frames_needed(label) * self._stride, self.geometry.min_width))
            line = self._augmentation(line, range(narrowest, self._widths[bucket] + 1), rng)
        targets = np.zeros(self._lengths[bucket], np.int32)
        targets[: len(label) + 1] = [*self._vocabulary.encode(label), END]
        return as_example(line, self._widths[bucket]) | {"targets": targets}


def frames_needed(label: str) -> int:
    """CTC needs a frame for each character, and a blank one between equal neighbours."""
    return len(label) + sum(map(str.__eq__, label, label[1:]))


def crowding(selection: Selection, geometry: Geometry, stride: int) -> Float[np.ndarray, " n"]:
    """Return the width that CTC needs for each line, over the width that it has. Above 1, the label does not fit."""
    return np.array([frames_needed(label) * stride for label in selection.texts]) / geometry.widths(selection.sizes)
