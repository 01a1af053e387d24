"""Resizing, cropping and augmenting an image. Normalisation happens later, on the device."""

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageEnhance, ImageOps

from jtrain.recipes.classify.config import AugmentConfig, ClassifyConfig


def preprocess(
    image: Image.Image, config: ClassifyConfig, rng: np.random.Generator | None = None
) -> UInt8[np.ndarray, "crop crop 3"]:
    """Scale the short side to `data.size` and crop a square: the central one or, with `rng`, a random augmented one."""
    size, crop = config.data.size, config.data.crop or config.data.size
    if rng:
        size = int(size * (1 + config.augment.zoom * rng.random()))
    scaled = np.array(image.size) * size // min(image.size)
    corner = rng.integers(scaled - crop + 1) if rng else np.rint((scaled - crop) / 2)
    # Resizing only the cropped region gives the same pixels, and its cost does not grow with the long side.
    box = np.minimum(np.array([corner, corner + crop]) * image.size / scaled, image.size)
    image = image.resize((crop, crop), Image.Resampling.BILINEAR, tuple(box.ravel().tolist()))
    return np.asarray((_augment(image, config.augment, rng) if rng else image).convert("RGB"))


def _augment(image: Image.Image, config: AugmentConfig, rng: np.random.Generator) -> Image.Image:
    if config.flip and rng.random() < 0.5:
        image = ImageOps.mirror(image)
    if config.rotation:
        image = image.rotate(rng.uniform(-config.rotation, config.rotation), Image.Resampling.BILINEAR)
    enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Sharpness
    for enhancer, amount in zip(enhancers, (config.brightness, config.contrast, config.sharpness), strict=True):
        if amount:
            image = enhancer(image).enhance(rng.uniform(1 - amount, 1 + amount))
    return image
