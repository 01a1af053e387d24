"""From a config to checked training and validation lines."""

import dataclasses
import functools
import itertools
import logging
import os
import random
import unicodedata
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from jtrain.data import records, text
from jtrain.data.problems import Problem, report_problems
from jtrain.data.splits import is_held_out
from jtrain.data.vocabulary import Vocabulary, describe_characters
from jtrain.errors import InputError
from jtrain.recipes.ocr import demo, lmdb_records, rendered
from jtrain.recipes.ocr.annotations import AnnotatedLines
from jtrain.recipes.ocr.fonts import open_fonts
from jtrain.recipes.ocr.geometry import Geometry, crop_of
from jtrain.recipes.ocr.ink import PAGE_ADVICE
from jtrain.recipes.ocr.lines import JoinedLines, Lines
from jtrain.recipes.ocr.packed import PackedLines
from jtrain.recipes.ocr.pairs import PairedLines

logger = logging.getLogger(__name__)

MAX_LABEL_LENGTH = 1000
MOST_SET_ASIDE = 5000
_RENDERED_ALONE, _MOST_RENDERED_FOR_VALIDATION = 20_000, 1000
# Even between wide margins, one line of narrow type has fewer characters than this in a square of its height.
_MOST_CHARACTERS_A_SQUARE = 25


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
        self._renders, self._crop = bool(config.data.fonts or config.data.corpus), crop_of(config)
        self._read: dict[str, Selection] = {}

    def whole(self, *splits: str) -> list[Selection]:
        """Return the good rows of `train` or `valid`, after reporting the bad rows of all these splits together."""
        opened = {split: self._open(split) for split in splits if split not in self._read}
        problems = {split: list(self._problems(lines, split)) for split, lines in opened.items()}
        report_problems([*itertools.chain(*problems.values())], self._data.skip_bad_rows)
        for split, lines in opened.items():
            rows = np.setdiff1d(np.arange(len(lines.texts)), [problem.row for problem in problems[split]])
            if not len(rows):
                raise InputError(f"{lines.origin} has no usable row. Are its paths relative to it, or to data.root?")
            if split == "train" and not any(lines.texts):
                raise InputError(f"{lines.origin} has no text in any row, so there is nothing to learn.")
            self._read[split] = Selection(lines, rows)
            self._warn_of_pages(self._read[split])
            self._warn_of_direction(self._read[split])
            self._warn_of_blanks(self._read[split])
        if opened and len(self._read) == 2 and self._data.train and self._data.train != self._data.valid:
            self._warn_of_overlap(self._read["train"], self._read["valid"])
        return [self._read[split] for split in splits]

    @property
    def splits(self) -> tuple[str, ...]:
        return ("train", "valid") if self._data.valid or not self._data.train else ("train",)

    def labels(self) -> list[str]:
        """Return the texts that a vocabulary must spell: those for training, and any set aside from them."""
        return [*self.whole(*self.splits)[0].texts, *(self._mixed_in.texts if self._mixed_in else ())]

    def training(self) -> Selection:
        return self._training

    def validation(self) -> Selection | None:
        if "valid" in self.splits:
            if not self._data.valid and (self._renders or "train" not in self._read):
                kind = "rendered lines, which are easier than real ones" if self._renders else "built-in demo data"
                logger.info("data.valid is not set, so the scores are on %s.", kind)
            return self.whole("valid")[0]
        return Selection(self.whole("train")[0].lines, self._set_aside) if len(self._set_aside) else None

    @functools.cached_property
    def _training(self) -> Selection:
        named = self._named_for_training
        if self._mixed_in is None:
            return named
        added = len(named.lines.texts) + np.arange(len(self._mixed_in.texts))
        return Selection(JoinedLines(named.lines, self._mixed_in), np.concatenate([named.rows, added]))

    @functools.cached_property
    def _named_for_training(self) -> Selection:
        whole = self.whole(*self.splits)[0]
        return whole if "valid" in self.splits else Selection(whole.lines, np.setdiff1d(whole.rows, self._set_aside))

    @functools.cached_property
    def _mixed_in(self) -> Lines | None:
        """The rendered lines that go with those of `data.train`."""
        if not (self._renders and self._data.train):
            return None
        count = self._data.rendered_lines or len(self._named_for_training.rows)
        logger.info("%s rendered lines are mixed with the real ones.", f"{count:,}")
        return rendered.RenderedLines(self._drawable(count), count, "train", self._crop)

    def _drawable(self, count: int) -> rendered.Drawable:
        if self._data.corpus:
            origin, paragraphs = self._data.corpus, text.read_lines(self._data.corpus)
        elif self._data.train:
            origin, paragraphs = self._data.train, self._named_for_training.texts
        else:
            origin, paragraphs = "the demo's text", demo.compose_texts("train", count, random.Random(0))
        texts = rendered.cut_into_lines(paragraphs, self._data.rendered_length, count)
        return rendered.find_drawable(texts, open_fonts(self._data.fonts), self._given, origin)

    @functools.cached_property
    def _rendered_alone(self) -> dict[str, tuple[rendered.Drawable, int]]:
        """Each split's texts, and how many lines to make of them."""
        count = self._data.rendered_lines or _RENDERED_ALONE
        drawable = self._drawable(count)
        if self._data.valid:
            return {"train": (drawable, count)}
        most = min(max(count // 10, 1), _MOST_RENDERED_FOR_VALIDATION)
        kept, held = rendered.hold_out(drawable, self._data.valid_share, most)
        return {"train": (kept, count), "valid": (held, most)}

    @functools.cached_property
    def _set_aside(self) -> Int[np.ndarray, " n"]:
        """Chosen by the images' checksums: the same for any seed or row order, and copies stay on one side."""
        (whole,) = self.whole("train")
        checksums = whole.lines.checksums[whole.rows]
        rows = whole.rows[is_held_out(checksums, self._data.valid_share, most=MOST_SET_ASIDE)]
        if len(rows):
            logger.info("data.valid is not set, so %d of the %d lines are set aside for it.", len(rows), len(checksums))
        return rows

    def _open(self, split: str) -> Lines:
        address, root = self._data[split], self._data.root
        if address is None and self._renders:
            return rendered.RenderedLines(*self._rendered_alone[split], split, self._crop)
        if address is None:
            return demo.DemoLines(split, self._data.demo_examples, self._crop)
        if address.startswith(records.PREFIX):
            return PackedLines(records.Split(address, root), address, self._crop)
        folder = os.path.dirname(address) if os.path.basename(address) == lmdb_records.DATA_FILE else address
        if os.path.isfile(os.path.join(folder, lmdb_records.DATA_FILE)):
            return PackedLines(lmdb_records.LmdbRecords(folder), folder, self._crop)
        if os.path.isdir(address):
            return PairedLines(address, self._crop)
        return AnnotatedLines(address, self._data, self._crop)

    def _problems(self, lines: Lines, split: str) -> Iterator[Problem]:
        yield from lines.problems
        geometry = Geometry.of(self._config)
        widths = geometry.natural_widths(lines.sizes)
        too_wide = np.flatnonzero(widths > geometry.max_width).tolist()
        if not self._data.squeeze:
            yield from (lines.problem(row, f"{lines.names[row]} {geometry.too_wide(widths[row])}") for row in too_wide)
        elif len(too_wide):
            logger.warning(
                "%d lines of %s are squeezed to %d px, the first at %s. Raise data.max_width to spare them.",
                *(len(too_wide), lines.origin, geometry.max_width, lines.place(too_wide[0])),
            )
        for row, label in enumerate(lines.texts):
            if len(label) > MAX_LABEL_LENGTH:
                yield lines.problem(row, f"the text has {len(label):,} characters; the limit is {MAX_LABEL_LENGTH:,}")
            elif split == "train" and self._given and (missing := self._given.missing_from(label)):
                yield lines.problem(row, f"data.vocabulary lacks {describe_characters(missing)}")

    def _warn_of_blanks(self, selection: Selection) -> None:
        if len(blank := selection.rows[[not label for label in selection.texts]]):
            logger.warning(
                "%d labels are empty, the first at %s. They count as blank images: remove any that are not.",
                *(len(blank), selection.lines.place(blank[0])),
            )

    def _warn_of_overlap(self, training: Selection, validation: Selection) -> None:
        # Checksums alone would collide by chance in large sets.
        candidates = np.isin(training.lines.checksums[training.rows], validation.lines.checksums[validation.rows])
        seen = {(training.lines.checksums[row], training.lines.texts[row]) for row in training.rows[candidates]}
        lines = validation.lines
        if shared := [row for row in validation.rows if (lines.checksums[row], lines.texts[row]) in seen]:
            logger.warning(
                "%d validation lines are also in the training data, which flatters the scores. The first is %s.",
                *(len(shared), lines.place(shared[0])),
            )

    def _warn_of_pages(self, selection: Selection) -> None:
        (widths, heights), lengths = selection.sizes.T, np.array([len(label) for label in selection.texts])
        pages = selection.rows[lengths > _MOST_CHARACTERS_A_SQUARE * np.maximum(widths / heights, 1)]
        if len(pages):
            first = selection.lines.place(pages[0])
            logger.warning(
                "%d images have too much text for one line, the first at %s. %s", len(pages), first, PAGE_ADVICE
            )

    def _warn_of_direction(self, selection: Selection) -> None:
        sample = selection.texts[:: 1 + len(selection.rows) // 10_000]
        share = sum(map(_runs_right_to_left, sample)) / len(sample)
        if share and not self._data.right_to_left:
            logger.warning(
                "%.3g%% of the labels in %s run from right to left, and the model reads from left to right. "
                "Train those lines apart from any others, with --config.data.right_to_left=True.",
                *(100 * share, selection.lines.origin),
            )


def _runs_right_to_left(label: str) -> bool:
    """As in Unicode's own algorithm, the first letter decides."""
    kinds = () if label.isascii() else map(unicodedata.bidirectional, label)
    return next((kind != "L" for kind in kinds if kind in ("L", "R", "AL")), False)
