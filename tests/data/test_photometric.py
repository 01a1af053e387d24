import colorsys

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from jtrain.data import photometric

ENHANCERS = {
    photometric.adjust_brightness: ImageEnhance.Brightness,
    photometric.adjust_contrast: ImageEnhance.Contrast,
    photometric.adjust_saturation: ImageEnhance.Color,
    photometric.adjust_sharpness: ImageEnhance.Sharpness,
}


@pytest.mark.parametrize("adjust", ENHANCERS)
@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 3)])
@pytest.mark.parametrize("factor", [0.4, 1.0, 1.7])
def test_tones_change_as_in_pillow(adjust, shape, factor):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    expected = np.asarray(ENHANCERS[adjust](Image.fromarray(image)).enhance(factor))
    # Pillow leaves the border unsharpened, and rounds down.
    np.testing.assert_allclose(adjust(image, factor)[1:-1, 1:-1].astype(int), expected[1:-1, 1:-1], atol=2)


@pytest.mark.parametrize("turns", [-0.25, 0.125])
def test_hues_turn_as_in_colorsys(turns):
    colours = np.random.default_rng(0).integers(0, 256, (1, 50, 3), np.uint8)
    in_hsv = (colorsys.rgb_to_hsv(*colour) for colour in colours[0].astype(float))
    expected = [colorsys.hsv_to_rgb((hue + turns) % 1, saturation, value) for hue, saturation, value in in_hsv]
    # The hue is held in 8 bits, and one step of it moves a channel by up to 6.
    np.testing.assert_allclose(photometric.adjust_hue(colours, turns)[0], expected, atol=9)
