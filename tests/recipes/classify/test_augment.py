import numpy as np
import pytest
from PIL import Image

from jtrain.data.formats.images import DEFAULT_RULES
from jtrain.recipes.classify.data.augment import augment
from jtrain.recipes.classify.data.preprocess import choose_loader
from tests.recipes.classify.support import recipe_for

NOTHING = {"zoom": 0.0, "flip": False, "rotation": 0.0, "brightness": 0.0, "contrast": 0.0, "sharpness": 0.0}


def augmented(pixels, count=200, **keys):
    keys = {f"augment__{key}": value for key, value in (NOTHING | keys).items()}
    config = recipe_for(None, data__size=40, data__crop=32, **keys).settings
    image = Image.fromarray(pixels)
    shrunk = np.asarray(choose_loader(config, DEFAULT_RULES, training=True).resize.apply(image))
    return [augment(shrunk, np.array(image.size), config, np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("size", [(100, 80), (40, 44), (22, 20)])
def test_a_random_crop_is_one_of_pillows_resized_image_and_reaches_every_corner(size):
    pixels = np.random.default_rng(0).integers(0, 256, size[::-1], np.uint8)
    scaled = [side * 40 // min(size) for side in size]
    resized = np.asarray(Image.fromarray(pixels).resize(scaled, Image.Resampling.BILINEAR), int)
    windows = np.lib.stride_tricks.sliding_window_view(resized, (32, 32))
    errors = [abs(windows - crop).max((2, 3)) for crop in augmented(pixels)]
    assert max(error.min() for error in errors) <= 1
    corners = np.array([np.unravel_index(error.argmin(), error.shape) for error in errors])
    assert corners.min(0).tolist() == [0, 0] and (corners.max(0) + 1).tolist() == list(windows.shape[:2])


def test_zoom_and_flip_cover_their_ranges():
    ramp = np.tile(np.arange(240, dtype=np.uint8), (240, 1))
    # Unzoomed, a pixel of the result spans 6 of the ramp's.
    slopes = np.array([np.polyfit(range(32), x[12], 1)[0] for x in augmented(ramp, zoom=0.5, flip=True)])
    assert 4 <= abs(slopes).min() < 4.2 and 5.8 < abs(slopes).max() < 6.05
    assert 0.4 < (slopes < 0).mean() < 0.6


def test_rotation_covers_its_range():
    ramp = np.tile(np.arange(240, dtype=np.uint8), (240, 1))
    gradients = [np.gradient(x[8:24, 8:24].astype(float)) for x in augmented(ramp, rotation=20.0)]
    angles = [np.degrees(np.arctan2(down.mean(), across.mean())) for down, across in gradients]
    assert -21 < min(angles) < -18 and 18 < max(angles) < 21
