"""From checked lines to padded examples."""

import hashlib

import numpy as np
from jaxtyping import Float, Int

from jtrain.data.buckets import choose_boundaries, round_up
from jtrain.data.source import Example, Source
from jtrain.data.vocabulary import END, Vocabulary
from jtrain.errors import InputError
from jtrain.recipes.ocr.augment import Augmentation
from jtrain.recipes.ocr.corpus import Selection
from jtrain.recipes.ocr.geometry import Geometry, as_example

_WIDTH_MULTIPLE = 16
_LINES_WORTH_A_BUCKET = 256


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
