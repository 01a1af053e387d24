"""From a config to checked sets of clips."""

import dataclasses
import functools
import logging
import os
import zlib

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict

from jtrain.data.problems import Problem, report_problems
from jtrain.data.splits import is_held_out
from jtrain.errors import InputError
from jtrain.recipes.caption import demo
from jtrain.recipes.caption.captions import Clip, read_captions
from jtrain.recipes.caption.features import Features, Scan
from jtrain.recipes.caption.frontend import ClipError
from jtrain.recipes.caption.library import Library
from jtrain.recipes.caption.sounds import Sound

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ClipSet:
    clips: list[Clip]
    sounds: list[Sound]
    scan: Scan

    def select(self, rows: Int[np.ndarray, " rows"]) -> "ClipSet":
        return ClipSet([self.clips[row] for row in rows], [self.sounds[row] for row in rows], self.scan.select(rows))


class ClipSets:
    """A set is read when first needed, so `eval` works without the training data, and `import` without any sound."""

    def __init__(self, data: ConfigDict, features: Features) -> None:
        self._data, self._features = data, features
        self._captions = functools.cache(self._read_captions)

    def captioned(self) -> list[Clip]:
        """Return all that the training file lists, whether or not it has sound or is set aside."""
        return self._captions("train")[0]

    def training(self) -> ClipSet:
        return self._whole_training.select(np.flatnonzero(~self._is_set_aside))

    def validation(self) -> ClipSet | None:
        if self._data.train and not self._data.valid:
            held = np.flatnonzero(self._is_set_aside)
            return self._whole_training.select(held) if len(held) else None
        clips, training = self._read("valid"), vars(self).get("_whole_training")
        if not (training or self._data.valid):
            logger.info("data.valid is not set, so these scores are on built-in demo data.")
        if training and (is_copy := np.isin(clips.scan.checksums, training.scan.checksums)).any():
            first = clips.clips[is_copy.argmax()].name
            logger.warning(
                "%d validation clips have the checksums of training clips, such as %s.", is_copy.sum(), first
            )
        return clips

    @functools.cached_property
    def _whole_training(self) -> ClipSet:
        return self._read("train")

    @functools.cached_property
    def _is_set_aside(self) -> np.ndarray:
        """Chosen by a checksum of the name, so that the seed, the rows' order and the audio's format do not matter."""
        keys = np.array([zlib.crc32(clip.name.encode(errors="replace")) for clip in self._whole_training.clips])
        if self._data.valid or not self._data.train or not self._data.valid_share:
            return np.zeros(len(keys), bool)
        held = is_held_out(keys, self._data.valid_share, least=2)  # CIDEr is undefined on one clip.
        logger.info("data.valid is not set, so %d of the %d clips are set aside for it.", held.sum(), len(keys))
        return held

    def _demo_sounds(self, split: str) -> list[demo.DemoSound]:
        count = self._data.demo_examples if split == "train" else min(self._data.demo_examples, demo.VALIDATION_CLIPS)
        return [demo.DemoSound(split, number) for number in range(count)]

    def _read_captions(self, split: str) -> tuple[list[Clip], list[Problem]]:
        if self._data[split] is None:
            return [sound.clip() for sound in self._demo_sounds(split)], []
        return read_captions(self._data[split], self._data.language, self._data.quoted)

    def _read(self, split: str) -> ClipSet:
        listed, problems = self._captions(split)
        problems, origin = list(problems), self._data[split] or f"the demo's {split} set"
        clips, sounds = self._find_sounds(split, listed, problems)
        scan, errors = self._features.scan(sounds, origin)
        problems += [clips[index].problem(f"{sounds[index]} {error}") for index, error in errors.items()]
        report_problems(problems, self._data.skip_bad_rows)
        if len(errors) == len(clips):
            raise InputError(f"{origin} has no usable clip.")
        if scan.is_silent.any():
            silent = [clips[index].name for index in np.flatnonzero(scan.is_silent)]
            listing = ", ".join(silent[:5]) + ", ..." * (len(silent) > 5)
            logger.warning("%d clips of %s are silent, and are used all the same: %s", len(silent), origin, listing)
        return ClipSet(clips, sounds, scan).select(np.flatnonzero(scan.lengths))

    def _find_sounds(self, split: str, listed: list[Clip], problems: list[Problem]) -> tuple[list[Clip], list[Sound]]:
        data = self._data
        if data[split] is None:
            return listed, [*self._demo_sounds(split)]
        address = (split == "valid" and data.valid_audio) or data.audio or data.root or os.path.dirname(data[split])
        library, clips, sounds = Library(address, data.root), [], []
        for clip in listed:
            try:
                sounds.append(library.find(clip.aliases))
                clips.append(clip)
            except ClipError as error:
                problems.append(clip.problem(f"{clip.name} {error}"))
        if listed and not clips:
            key = "data.audio" if split == "train" else "data.valid_audio"
            raise InputError(f"{problems[-len(listed)]}. No clip of that file was found. Say where they are in {key}.")
        return clips, sounds
