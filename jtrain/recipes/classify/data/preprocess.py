"""Resizing and cropping an image. Normalisation happens later, on the device."""

import functools
import math

import numpy as np
from jaxtyping import Bool, Int, UInt8
from PIL import Image

from jtrain.data.formats.images import ImageRules
from jtrain.data.image_loader import ImageLoader, Transform
from jtrain.recipes.classify.config import ClassifyConfig

CROP_ADVICE = "The model sees one square, less than a third of the picture: pad it to a square, or cut it up."


def is_mostly_cropped(sizes: Int[np.ndarray, "*n 2"]) -> Bool[np.ndarray, "*n"]:
    return sizes.max(-1) > 3 * sizes.min(-1)


def preprocess(image: Image.Image, config: ClassifyConfig) -> UInt8[np.ndarray, "crop crop 3"]:
    """Scale the short side to `data.size` and crop the central square, as evaluation does."""
    return np.asarray(_crop_centre(image, config.data.size, config.data.crop or config.data.size).convert("RGB"))


def choose_loader(config: ClassifyConfig, rules: ImageRules, training: bool) -> ImageLoader:
    """Return a loader of central squares or, for training, of whole images as large as augmentation can need."""
    data, side = config.data, math.floor(config.data.size * (1 + config.augment.zoom))
    resize = Transform(f"short side {side}", functools.partial(_shrink, short_side=side))
    if not training:
        crop = data.crop or data.size
        resize = Transform(f"centre {crop} of {data.size}", functools.partial(_crop_centre, size=data.size, crop=crop))
    return ImageLoader(resize=resize, cache_gb=data.cache_gb, workers=data.workers, rules=rules)


def _shrink(image: Image.Image, short_side: int) -> Image.Image:
    scaled = np.array(image.size) * min(short_side, *image.size) // min(image.size)
    return image.resize(scaled.tolist(), Image.Resampling.BILINEAR)


def _crop_centre(image: Image.Image, size: int, crop: int) -> Image.Image:
    scaled = np.array(image.size) * size // min(image.size)
    return resize_and_crop(image, scaled, np.rint((scaled - crop) / 2).astype(int), crop)


def resize_and_crop(
    image: Image.Image, scaled: Int[np.ndarray, " 2"], corner: Int[np.ndarray, " 2"], crop: int
) -> Image.Image:
    """Return the square at `corner` of the image once it has the size `scaled`. Training and evaluation share it."""
    # Resizing only the cropped region gives the same pixels, and its cost does not grow with the long side.
    box = np.minimum(np.array([corner, corner + crop]) * image.size / scaled, image.size)
    return image.resize((crop, crop), Image.Resampling.BILINEAR, tuple(box.ravel().tolist()))
