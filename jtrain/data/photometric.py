"""Changes of an image's tones, for augmentation. The `adjust_` functions are torchvision's, in OpenCV.

A factor of 1 changes nothing.
"""

import contextlib
from collections.abc import Iterator

import cv2
import numpy as np
from jaxtyping import Float

from jtrain.data.image_cache import Pixels

LEVELS = np.arange(256, dtype=np.float32)

_LUMA = np.array([0.299, 0.587, 0.114])
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """Keep OpenCV on the calling thread. On small images its idle threads spin for longer than the work takes."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


def apply_curve(image: Pixels, curve: Float[np.ndarray, " 256"]) -> Pixels:
    """Replace each level by its entry in `curve`, clipped to 8 bits."""
    return cv2.LUT(image, (np.minimum(np.maximum(curve, 0), 255) + 0.5).astype(np.uint8))


def adjust_brightness(image: Pixels, factor: float) -> Pixels:
    return cv2.convertScaleAbs(image, alpha=factor)


def adjust_contrast(image: Pixels, factor: float) -> Pixels:
    means = cv2.mean(image)
    grey = means[0] if image.ndim == 2 else float(_LUMA @ means[:3])
    return cv2.addWeighted(image, factor, image, 0, grey * (1 - factor))


def adjust_saturation(image: Pixels, factor: float) -> Pixels:
    return image if image.ndim == 2 else cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA)


def adjust_hue(image: Pixels, turns: float) -> Pixels:
    """Move each colour around the colour wheel, by a share of a full turn."""
    if image.ndim == 2:
        return image
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 0] += np.uint8(round(256 * turns) % 256)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)


def adjust_sharpness(image: Pixels, factor: float) -> Pixels:
    return cv2.addWeighted(image, factor, cv2.filter2D(image, -1, _SMOOTH), 1 - factor, 0)


def smooth_noise(shape: tuple[int, ...], grain: float, rng: np.random.Generator) -> Float[np.ndarray, "h w"]:
    """Return values from 0 to 1 that vary over about `grain` pixels."""
    return cv2.resize(rng.random([2 + int(length / grain) for length in shape], np.float32), shape[::-1])
