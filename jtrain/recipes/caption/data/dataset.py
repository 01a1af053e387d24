"""`ClipDataset`: the clips of a caption file, each matched with its audio and checked once."""

import functools
import json
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jtrain.data import cache
from jtrain.data.bad_rows import BadRow
from jtrain.data.dataset import Dataset, Digests, GroupKeys, Rows, digests
from jtrain.errors import BadInputError, InputError, LostInputError
from jtrain.recipes.caption.data.audio import Audio
from jtrain.recipes.caption.data.captions import Captions, Clip, Words
from jtrain.recipes.caption.data.frontend import Frames
from jtrain.recipes.caption.data.loader import FeatureLoader


class AudioScan(NamedTuple):
    """What is known of each clip without reading it again. The rows of clips that cannot be used are zeros."""

    lengths: Int[np.ndarray, " n"]
    """In frames."""
    digests: Digests
    is_silent: Bool[np.ndarray, " n"]
    sums: Float[np.ndarray, "n 2 mels"]
    """Each mel band's sum and sum of squares."""


class CaptionedAudio(NamedTuple):
    """The clips and bad rows of one caption file, and how to find their audio."""

    captions: Captions
    find: Callable[[Clip], Audio]
    """Returns a clip's audio, or raises `BadInputError`."""


class ClipDataset(Dataset):
    """One row for each clip that has audio. Making one reads the audio that is new or changed since the last time.

    Args:
        name: The split, as in `data.NAME`.
        origin: The caption files.
        loader: Computes and caches the features.
        parts: What each of those files holds.
    """

    noun = "clips"
    min_held_out = 2  # CIDEr is undefined on one clip.

    def __init__(self, name: str, origin: str, loader: FeatureLoader, parts: Sequence[CaptionedAudio]) -> None:
        self.origin, self._loader = origin, loader
        self.clips: list[Clip] = []
        self.audio: list[Audio] = []
        bad_rows: list[BadRow] = []
        for part in parts:
            bad_rows += self._add(part, name)
        dtypes = np.int32, np.uint64, bool, (float, (2, loader.front_end.mels))
        self.scan = AudioScan(*(np.zeros(len(self), dtype) for dtype in dtypes))
        stamps = digests(audio.stamp() for audio in self.audio)
        # Workers get this function, and need neither the captions nor the scan.
        measure = functools.partial(_measure, loader, self.audio)
        key = f"audio scan {name} {origin} {loader.front_end}"
        errors = cache.scan(key, origin, self.scan, measure, stamps, loader.workers, loader.cache_gb)
        unreadable = [self.clips[row].bad_row(f"{self.audio[row]} {cause}", row) for row, cause in errors.items()]
        self.bad_rows = bad_rows + unreadable

    def _add(self, part: CaptionedAudio, name: str) -> list[BadRow]:
        """Add the clips of one file that have audio, and return its bad rows."""
        listed, bad_rows = part.captions
        missing = []
        for clip in listed:
            try:
                self.audio.append(part.find(clip))
                self.clips.append(clip)
            except BadInputError as error:
                missing.append(clip.bad_row(f"{clip.name} {error}"))
        if missing and len(missing) == len(listed):
            key = "audio" if name == "train" else f"{name}_audio"
            raise InputError(f"{missing[0]}. No clip of that file was found. Say where they are in data.{key}.")
        return bad_rows + missing

    def __len__(self) -> int:
        return len(self.clips)

    def frames(self, row: int) -> Frames:
        """Return the log-mel features of a good row."""
        try:
            return self._loader.frames(self.audio[row])
        except BadInputError as error:
            raise LostInputError(f"{self.audio[row]} {error}. It was intact when checked.") from None

    def captions(self, rows: Rows) -> list[list[Words]]:
        """Return the reference captions of each of these clips."""
        return [self.clips[row].captions for row in rows]

    def place(self, row: int) -> str:
        return self.clips[row].name

    def input_digests(self, rows: Rows) -> Digests:
        return self.scan.digests[rows]

    def label_digest(self, rows: Rows) -> int:
        return cache.digest(json.dumps(self.captions(rows)))

    def group_keys(self, rows: Rows) -> GroupKeys:
        """Hold clips out by name, so that the choice is the same for audio files and for precomputed features."""
        return np.array([zlib.crc32(self.clips[row].name.encode(errors="replace")) for row in rows])


def _measure(loader: FeatureLoader, audio: Sequence[Audio], row: int) -> tuple:
    """Return a clip's row of `AudioScan`."""
    frames = loader.frames(audio[row])
    content, sums = audio[row].content(frames), (frames.sum(0, float), np.square(frames, dtype=float).sum(0))
    return len(frames), cache.digest(content), np.ptp(frames) < 1e-3, sums
