"""Random crops and changes of training images, with OpenCV."""

import cv2
import numpy as np
from jaxtyping import Int
from PIL import Image

from jtrain.data.image_cache import Pixels
from jtrain.data.photometric import adjust_brightness, adjust_contrast, adjust_sharpness, single_threaded
from jtrain.recipes.classify.config import ClassifyConfig
from jtrain.recipes.classify.data.preprocess import resize_and_crop


@single_threaded()
def augment(
    image: Pixels, original_size: Int[np.ndarray, " 2"], config: ClassifyConfig, rng: np.random.Generator
) -> Pixels:
    """Return a randomly changed square of an image. `original_size` is its width and height before it was shrunk."""
    settings, crop = config.augment, config.data.crop or config.data.size
    size = int(config.data.size * (1 + settings.zoom * rng.random()))
    scaled = original_size.astype(np.int64) * size // original_size.min()
    image = _crop_scaled(image, scaled, rng.integers(scaled - crop + 1), crop)
    if settings.flip and rng.random() < 0.5:
        image = cv2.flip(image, 1)
    if settings.rotation:
        angle = rng.uniform(-settings.rotation, settings.rotation)
        image = cv2.warpAffine(image, cv2.getRotationMatrix2D(((crop - 1) / 2,) * 2, angle, 1), (crop, crop))
    amounts = settings.brightness, settings.contrast, settings.sharpness
    for adjust, amount in zip((adjust_brightness, adjust_contrast, adjust_sharpness), amounts, strict=True):
        if amount:
            image = adjust(image, rng.uniform(1 - amount, 1 + amount))
    return image


def _crop_scaled(image: Pixels, scaled: Int[np.ndarray, " 2"], corner: Int[np.ndarray, " 2"], crop: int) -> Pixels:
    """Return the square at `corner` of the image, as it would be at the size `scaled`."""
    if image.shape[1::-1] == tuple(scaled):
        return image[corner[1] : corner[1] + crop, corner[0] : corner[0] + crop]
    return np.asarray(resize_and_crop(Image.fromarray(image), scaled, corner, crop))
