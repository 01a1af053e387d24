"""From log-mel features to the model's inputs: standardising, padding and, in training, SpecAugment."""

from typing import NamedTuple

import numpy as np

from jtrain.data.source import Example
from jtrain.data.splits import Split
from jtrain.recipes.caption.config import AugmentConfig
from jtrain.recipes.caption.data.dataset import ClipDataset
from jtrain.recipes.caption.data.frontend import Frames

Scaler = dict[str, list[float]]
"""The asset `scaler`: each mel band's `mean` and standard `deviation`."""


def fit_scaler(split: Split[ClipDataset]) -> Scaler:
    """Compute the statistics over all frames of a split."""
    scan = split.dataset.scan
    mean, mean_square = scan.sums[split.rows].sum(0) / scan.lengths[split.rows].sum()
    variance = mean_square - mean**2
    # A constant band, such as one that has no FFT bin, is not scaled.
    return {"mean": mean.tolist(), "deviation": np.sqrt(np.where(variance > 1e-6, variance, 1)).tolist()}


class Preprocessor(NamedTuple):
    """Turns a clip's features into the model's inputs, `frames` and `length`, padded to `size` frames."""

    scaler: Scaler | None
    stride: int
    """The number of frames in one step of the encoder's output."""

    def __call__(self, frames: Frames, size: int) -> Example:
        return self.write(frames, np.empty((size, frames.shape[1]), np.float32))

    def write(self, frames: Frames, padded: Frames) -> Example:
        """Make the inputs with `padded` as their `frames`, overwriting all of it."""
        if len(frames) < self.stride:
            # A clip shorter than one step would give the decoder no input, so it is repeated.
            frames = np.resize(frames, (self.stride, frames.shape[1]))
        own = padded[: len(frames)]
        own[:], padded[len(frames) :] = frames, 0
        if self.scaler:
            own -= np.array(self.scaler["mean"], np.float32)
            own /= np.array(self.scaler["deviation"], np.float32)
        return {"frames": padded, "length": np.array(len(frames), np.int32)}


def spec_augment(frames: Frames, config: AugmentConfig, rng: np.random.Generator) -> None:
    """Apply SpecAugment (Park et al., 2019) in place: fill spans of time and of mel bands with the clip's mean."""
    if rng.random() < config.share:
        fill = frames.mean()
        for lines, limit in ((frames, config.frames), (frames.T, config.mels)):
            for _ in range(config.masks):
                # The width is drawn in two steps, as in the original, which favours narrow masks.
                widest = int(rng.integers(max(limit, 1)))
                width = min(int(rng.integers(max(widest, 1))), len(lines) // 2)
                start = rng.integers(len(lines) - width + 1)
                lines[start : start + width] = fill
