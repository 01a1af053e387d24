"""Frames that are computed once and kept in the cache, and what a first pass over them finds."""

import dataclasses
import hashlib
import io
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt32
from tqdm import tqdm

from jtrain.data import cache
from jtrain.recipes.caption.frontend import ClipError, Frames, FrontEnd
from jtrain.recipes.caption.sounds import Sound

logger = logging.getLogger(__name__)


class Scan(NamedTuple):
    lengths: Int[np.ndarray, " n"]
    """In frames; 0 for a clip that cannot be used."""
    checksums: UInt32[np.ndarray, " n"]
    is_silent: Bool[np.ndarray, " n"]
    sums: Float[np.ndarray, "n 2 mels"]
    """Each band's sum and sum of squares."""

    def select(self, rows: Int[np.ndarray, " rows"]) -> "Scan":
        return Scan(*(column[rows] for column in self))


@dataclasses.dataclass(frozen=True)
class Features:
    front_end: FrontEnd

    def read(self, sound: Sound) -> Frames:
        if sound.is_computed:
            try:
                return np.load(self._file(self._stamp(sound)))
            except (OSError, ValueError, EOFError):
                pass
        return sound.frames(self.front_end)

    def scan(self, sounds: Sequence[Sound], name: str) -> tuple[Scan, dict[int, str]]:
        """Read the sounds that are new or changed since the last scan under this `name`. Return any errors by index."""
        count, key = len(sounds), f"sounds 1: {name} {self.front_end}"
        errors: dict[int, str] = {}
        stamps = np.fromiter(map(self._stamp, sounds), np.uint64, count)
        zeros = np.zeros(count, np.int32)
        scan = Scan(zeros, zeros.astype(np.uint32), zeros.astype(bool), np.zeros((count, 2, self.front_end.mels)))
        known = np.zeros(count, bool)
        if cached := cache.read_scan(key):
            known = np.isin(stamps, cached["stamps"])
            for field, column in scan._asdict().items():
                column[known] = cached[field][np.searchsorted(cached["stamps"], stamps[known])]
            known &= [
                not sound.is_computed or self._file(stamp).exists()
                for sound, stamp in zip(sounds, stamps.tolist(), strict=True)
            ]
        if known.all():
            return scan, errors
        logger.info("Reading %s clips of %s; the result is cached.", f"{(~known).sum():,}", name)
        is_writable = True
        for index in tqdm(np.flatnonzero(~known).tolist(), unit=" clips", leave=False, disable=None, delay=1):
            try:
                frames = sounds[index].frames(self.front_end)
            except ClipError as error:
                errors[index] = str(error)
                continue
            if sounds[index].is_computed and is_writable:
                np.save(content := io.BytesIO(), frames)
                is_writable = cache.write_cached(self._file(int(stamps[index])), content.getvalue())
            scan.lengths[index], scan.checksums[index] = len(frames), sounds[index].checksum(frames)
            scan.is_silent[index] = np.ptp(frames) < 1e-3
            scan.sums[index] = frames.sum(0, float), np.square(frames, dtype=float).sum(0)
        good = np.flatnonzero(scan.lengths)
        good = good[stamps[good].argsort()]
        cache.write_scan(key, {"stamps": stamps[good]} | scan.select(good)._asdict())
        return scan, errors

    def _stamp(self, sound: Sound) -> int:
        identity = f"{sound.identity()} {dataclasses.replace(self.front_end, max_seconds=0)}"
        return int.from_bytes(hashlib.blake2b(os.fsencode(identity), digest_size=8).digest())

    def _file(self, stamp: int) -> Path:
        return cache.cache_folder() / "log-mels" / f"{stamp % 256:02x}" / f"{stamp:016x}.npy"


class Scaler(NamedTuple):
    mean: list[float]
    deviation: list[float]

    @classmethod
    def fit(cls, scan: Scan) -> "Scaler":
        mean, mean_square = scan.sums.sum(0) / scan.lengths.sum()
        variance = mean_square - mean**2
        # A band that never changes, such as one with no FFT bin in it, is left at its size.
        return cls(mean.tolist(), np.sqrt(np.where(variance > 1e-6, variance, 1)).tolist())

    def __call__(self, frames: Frames) -> Frames:
        return (frames - np.array(self.mean, np.float32)) / np.array(self.deviation, np.float32)
