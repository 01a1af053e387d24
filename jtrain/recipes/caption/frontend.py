"""From a sound file to log-mel frames."""

import dataclasses
import functools
import os

import numpy as np
import scipy.fft
import scipy.sparse
import soundfile
import soxr
from jaxtyping import Float

Frames = Float[np.ndarray, "frames mels"]

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
_BLOCK = 1 << 16
_FRAMES_AT_A_TIME = 1024
# Slaney's scale is linear up to 1 kHz, which is 15 mel, and then takes 27 mel for each factor of 6.4.
_KNEE_HZ, _KNEE_MEL, _MEL_A_NEPER = 1000, 15, 27 / np.log(6.4)


class ClipError(Exception):
    """One clip cannot be used. The message follows its name."""


@dataclasses.dataclass(frozen=True)
class FrontEnd:
    """The keys under `audio`, and the length past which a clip is refused."""

    rate: int
    fft: int
    window: int
    hop: int
    mels: int
    lowest: float
    highest: float
    scale: str
    floor: float
    max_seconds: float

    def check_length(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise ClipError(f"lasts {seconds:,.0f} s, more than data.max_seconds ({self.max_seconds:g})")

    def read(self, path: str) -> Float[np.ndarray, " samples"]:
        """Return a file's sound at this rate, with its channels averaged."""
        try:
            with open(path, "rb") as stream, soundfile.SoundFile(stream.fileno(), closefd=False) as sound:
                self.check_length(sound.frames / sound.samplerate)
                blocks = []
                # A header may promise more than the file holds.
                while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
                    blocks.append(block.mean(1))
                rate = sound.samplerate
        except OSError as error:
            raise ClipError(
                "is a folder with no sound in it" if os.path.isdir(path) else f"cannot be read ({error.strerror})"
            ) from None
        except soundfile.LibsndfileError as error:
            raise ClipError(f"cannot be read as sound ({error.error_string.strip(' .')})") from None
        samples = np.concatenate([np.zeros(0, np.float32), *blocks])
        return samples if rate == self.rate else soxr.resample(samples, rate, self.rate)

    def log_mel(self, samples: Float[np.ndarray, " samples"]) -> Frames:
        """Return `1 + samples // hop` frames, each centred on its sample."""
        self.check_length(len(samples) / self.rate)
        if not len(samples):
            raise ClipError("holds no sound")
        if not np.isfinite(samples).all():
            raise ClipError("holds samples that are not finite")
        padded = np.pad(samples.astype(float), (self.fft // 2, (self.fft + 1) // 2), "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.fft)[:: self.hop]
        bands = []
        for start in range(0, len(frames), _FRAMES_AT_A_TIME):
            spectra = scipy.fft.rfft(frames[start : start + _FRAMES_AT_A_TIME] * self._taper)
            bands.append((spectra.real**2 + spectra.imag**2) @ self._filters)
        return np.log(np.concatenate(bands) + self.floor).astype(np.float32)

    @functools.cached_property
    def _taper(self) -> Float[np.ndarray, " fft"]:
        """A periodic Hann window, centred."""
        margin = self.fft - self.window
        return np.pad(np.hanning(self.window + 1)[:-1], (margin // 2, margin - margin // 2))

    @functools.cached_property
    def _filters(self) -> scipy.sparse.csc_array:
        """Triangles of equal area, as [bins, mels]. A dense product would wake BLAS's threads for each clip."""
        edges = self._hertz(np.linspace(self._mel(self.lowest), self._mel(self.highest), self.mels + 2))
        low, peak, high = edges[:-2], edges[1:-1], edges[2:]
        bins = np.fft.rfftfreq(self.fft, 1 / self.rate)[:, None]
        triangles = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak))
        return scipy.sparse.csc_array(np.maximum(triangles, 0) * 2 / (high - low))

    def _mel(self, hertz: float) -> float:
        if self.scale == "htk":
            return 2595 * np.log10(1 + hertz / 700)
        return hertz * _KNEE_MEL / _KNEE_HZ if hertz < _KNEE_HZ else _KNEE_MEL + _MEL_A_NEPER * np.log(hertz / _KNEE_HZ)

    def _hertz(self, mels: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        if self.scale == "htk":
            return 700 * (10 ** (mels / 2595) - 1)
        return _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) / _MEL_A_NEPER))
