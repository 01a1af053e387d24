"""Clips as padded examples."""

import dataclasses
import zlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from jtrain.data.buckets import choose_boundaries
from jtrain.data.source import Example, Source
from jtrain.data.vocabulary import END, PAD, Vocabulary
from jtrain.recipes.caption.features import Features, Scaler
from jtrain.recipes.caption.frontend import Frames
from jtrain.recipes.caption.sets import ClipSet


@dataclasses.dataclass(frozen=True)
class SpecAugment:
    """Hides spans of time and of bands behind the clip's mean, in a `share` of the examples (Park et al., 2019)."""

    share: float
    masks: int
    frames: int
    mels: int

    def __call__(self, frames: Frames, rng: np.random.Generator) -> Frames:
        if rng.random() >= self.share:
            return frames
        masked, fill = frames.copy(), frames.mean()
        for lines, limit in ((masked, self.frames), (masked.T, self.mels)):
            for _ in range(self.masks):
                # Two draws, as in the original, which makes narrow masks the commonest.
                widest = int(rng.integers(max(limit, 1)))
                width = min(int(rng.integers(max(widest, 1))), len(lines) // 2)
                start = rng.integers(len(lines) - width + 1)
                lines[start : start + width] = fill
        return masked


@dataclasses.dataclass(frozen=True)
class Framing:
    """What is done to frames on their way to the model."""

    scaler: Scaler | None
    stride: int
    """The frames that make one step of the encoder."""

    def __call__(self, frames: Frames, size: int) -> Example:
        frames = self.scaler(frames) if self.scaler else frames
        # A clip shorter than one step would leave the decoder nothing to hear, so it is repeated.
        frames = np.resize(frames, (max(len(frames), self.stride), frames.shape[1]))
        return {"frames": np.pad(frames, ((0, size - len(frames)), (0, 0))), "length": np.array(len(frames), np.int32)}


class ClipSource(Source):
    """In training, which `augment` stands for, one example for each caption. Otherwise one for each clip.

    With `reference_words`, an example also has all its clip's captions, numbered by that vocabulary.
    """

    def __init__(
        self,
        clips: ClipSet,
        features: Features,
        framing: Framing,
        vocabulary: Vocabulary,
        buckets: int,
        augment: SpecAugment | None = None,
        reference_words: Vocabulary | None = None,
    ) -> None:
        self.clips, self.sounds, self.features = clips.clips, clips.sounds, features
        self._framing, self._augment, self._checksums = framing, augment, clips.scan.checksums
        self._vocabulary, self._reference_words = vocabulary, reference_words
        counts = np.array([len(clip.captions) for clip in self.clips])
        self._pairs = [(row, which) for row, count in enumerate(counts) for which in range(count if augment else 1)]
        self._sizes = choose_boundaries(clips.scan.lengths, buckets, framing.stride)
        self._buckets = np.searchsorted(self._sizes, clips.scan.lengths)
        longest = np.array([max(map(len, clip.captions)) for clip in self.clips])
        self._text_shapes = [
            (counts[self._buckets == bucket].max(), longest[self._buckets == bucket].max())
            for bucket in range(len(self._sizes))
        ]

    def __len__(self) -> int:
        return len(self._pairs)

    def buckets(self) -> Int[np.ndarray, " n"]:
        return self._buckets[[row for row, _ in self._pairs]]

    def example(self, index: int, rng: np.random.Generator | None) -> Example:
        row, which = self._pairs[index]
        captions, bucket = self.clips[row].captions, self._buckets[row]
        example = self._framing(self.features.read(self.sounds[row]), self._sizes[bucket])
        if rng and self._augment:
            example["frames"][: example["length"]] = self._augment(example["frames"][: example["length"]], rng)
        count, words = self._text_shapes[bucket]
        example["targets"] = pad_ids([[*self._vocabulary.encode(captions[which]), END]], 1, words + 1)[0]
        if self._reference_words:
            example["references"] = pad_ids([*map(self._reference_words.encode, captions)], count, words)
        return example

    def fingerprint(self) -> str:
        captions = repr([clip.captions for clip in self.clips]).encode(errors="replace")
        return f"{len(self.clips)} clips, checksum {zlib.crc32(captions, zlib.crc32(self._checksums.tobytes())):08x}"


def pad_ids(sequences: Sequence[Sequence[int]], rows: int, length: int) -> Int[np.ndarray, "rows length"]:
    padded = np.full((rows, length), PAD, np.int32)
    for row, ids in zip(padded, sequences, strict=False):
        row[: len(ids)] = ids
    return padded
