"""The audio front end: decoding, resampling and log-mel spectrograms."""

import contextlib
import functools
import io
import os

import numpy as np
import scipy.fft
import scipy.sparse
import soundfile
import soxr
from jaxtyping import Float

from jtrain.errors import BadInputError
from jtrain.recipes.caption.config import AudioConfig

Samples = Float[np.ndarray, " samples"]
Frames = Float[np.ndarray, "frames mels"]

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3")
_BLOCK = 1 << 16
_FRAMES_AT_A_TIME = 1024
# Slaney's scale is linear up to 1 kHz, which is 15 mel, and then takes 27 mel for each factor of 6.4.
_KNEE_HZ, _KNEE_MEL, _MELS_PER_LOG_HZ = 1000, 15, 27 / np.log(6.4)


class FrontEnd(AudioConfig):
    """Computes features with the `audio` keys. It refuses a clip that is longer than `max_seconds`."""

    max_seconds: float

    def check_length(self, seconds: float) -> None:
        if seconds > self.max_seconds:
            raise BadInputError(f"lasts {seconds:,.0f} s, more than data.max_seconds ({self.max_seconds:g})")

    def read(self, file: str | bytes) -> Samples:
        """Return the samples of a file, given its path or its content, resampled and with the channels averaged."""
        try:
            with contextlib.ExitStack() as stack:
                stream = io.BytesIO(file) if isinstance(file, bytes) else stack.enter_context(open(file, "rb")).fileno()
                sound = stack.enter_context(soundfile.SoundFile(stream, closefd=False))
                self.check_length(sound.frames / sound.samplerate)
                blocks = [np.zeros(0, np.float32)]
                # Read in blocks, because a header may claim more samples than the file holds.
                while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
                    blocks.append(block.mean(1))
                rate = sound.samplerate
        except OSError as error:
            cause = "is a folder with no sound in it" if os.path.isdir(file) else f"cannot be read ({error.strerror})"
            raise BadInputError(cause) from None
        except soundfile.LibsndfileError as error:
            raise BadInputError(f"cannot be read as sound ({error.error_string.strip(' .')})") from None
        samples = np.concatenate(blocks)
        return samples if rate == self.rate else soxr.resample(samples, rate, self.rate)

    def log_mel(self, samples: Samples) -> Frames:
        """Return `1 + samples // hop` frames, each centred on its sample."""
        self.check_length(len(samples) / self.rate)
        if not len(samples):
            raise BadInputError("holds no sound")
        if not np.isfinite(samples).all():
            raise BadInputError("holds samples that are not finite")
        padded = np.pad(samples.astype(float), (self.fft // 2, (self.fft + 1) // 2), "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.fft)[:: self.hop]
        bands = []
        for start in range(0, len(frames), _FRAMES_AT_A_TIME):
            spectra = scipy.fft.rfft(frames[start : start + _FRAMES_AT_A_TIME] * self._window)
            bands.append((spectra.real**2 + spectra.imag**2) @ self._filterbank)
        return np.log(np.concatenate(bands) + self.floor).astype(np.float32)

    @functools.cached_property
    def _window(self) -> Float[np.ndarray, " fft"]:
        """A periodic Hann window, centred."""
        margin = self.fft - self.window
        return np.pad(np.hanning(self.window + 1)[:-1], (margin // 2, margin - margin // 2))

    @functools.cached_property
    def _filterbank(self) -> scipy.sparse.csc_array:
        """Triangular filters of equal area, as [bins, mels]. It is sparse so that no clip starts BLAS's threads."""
        edges = self._mel_to_hz(np.linspace(self._hz_to_mel(self.lowest), self._hz_to_mel(self.highest), self.mels + 2))
        low, peak, high = edges[:-2], edges[1:-1], edges[2:]
        bins = np.fft.rfftfreq(self.fft, 1 / self.rate)[:, None]
        triangles = np.minimum((bins - low) / (peak - low), (high - bins) / (high - peak))
        return scipy.sparse.csc_array(np.maximum(triangles, 0) * 2 / (high - low))

    def _hz_to_mel(self, hz: float) -> float:
        if self.scale == "htk":
            return 2595 * np.log10(1 + hz / 700)
        return hz * _KNEE_MEL / _KNEE_HZ if hz < _KNEE_HZ else _KNEE_MEL + _MELS_PER_LOG_HZ * np.log(hz / _KNEE_HZ)

    def _mel_to_hz(self, mels: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        if self.scale == "htk":
            return 700 * (10 ** (mels / 2595) - 1)
        return _KNEE_HZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) / _MELS_PER_LOG_HZ))
