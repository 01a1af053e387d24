"""Makes set type look printed and then scanned or photographed. Each step is random, and most skip most lines."""

import math

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from numpy.random import Generator

from jtrain.data.photometric import single_threaded, smooth_noise
from jtrain.recipes.ocr.data.synthetic.typeset import BASELINE, EM, HEIGHT, Coverage

Plane = Float[np.ndarray, "h w"]


@single_threaded()
def degrade(ink: Coverage, aspect: float, is_dotted: bool, rng: Generator) -> UInt8[np.ndarray, "h w"]:
    """Return a grey picture of a line, widened by `aspect`. A line that `is_dotted` has lost enough detail already."""
    box = cv2.boundingRect((ink > 0.1).view(np.uint8))
    page = _cut_out(ink, _add_surroundings(ink, box, rng), box, aspect, rng)
    if rng.random() < (0.3 if is_dotted else 0.7):
        page = _spread_or_erode(page, 0.4 if is_dotted else 1, rng)
    page = _add_specks(page, rng)
    if rng.random() < 0.3:
        return _binarise(page, rng)
    if rng.random() < (0.5 if is_dotted else 0.15):
        page = page * (1 - rng.uniform(0.2, 0.65) * smooth_noise(page.shape, rng.uniform(3, 40), rng))
    # Narrow letters need more pixels to the em to stay legible.
    scale = min(math.exp(rng.uniform(math.log(0.36), math.log(1.3))) / min(aspect, 1), 1)
    return _photograph(_put_on_paper(_shrink(page, scale), rng), scale, rng)


def _add_surroundings(ink: Coverage, box: cv2.typing.Rect, rng: Generator) -> Coverage:
    """Add the lines above and below, which are this one shifted, and rules."""
    (left, top, width, height), page = box, ink.copy()
    if rng.random() < 0.2:
        leading = max(round(EM * rng.uniform(0.95, 1.35)), height - 2)
        for shift in (-leading, leading):
            if rng.random() < 0.7:
                offset = np.array([[1, 0, rng.uniform(-0.4, 0.4) * width], [0, 1, shift]])
                page = np.maximum(page, cv2.warpAffine(ink, offset, ink.shape[::-1]))
    if rng.random() < 0.08:
        near = BASELINE + rng.uniform(0.06, 0.2) * EM, top + height + rng.uniform(2, 10), top - rng.uniform(3, 10)
        y, period = int(near[rng.integers(3)]), int(rng.integers(5, 24))
        is_drawn = np.arange(page.shape[1]) % period < period * (1 if rng.random() < 0.7 else 0.6)
        page[max(y, 0) : y + int(rng.integers(1, 4)), is_drawn] = 1
    if rng.random() < 0.02:
        x = int(max(left - rng.uniform(5, 15), 0) if rng.random() < 0.5 else left + width + rng.uniform(3, 12))
        page[:, x : x + int(rng.integers(1, 4))] = 1
    return page


def _cut_out(ink: Coverage, page: Coverage, box: cv2.typing.Rect, aspect: float, rng: Generator) -> Plane:
    """Slant, tilt and widen the page, and crop it around `ink`, with margins from none to half the line's height."""
    slant = rng.uniform(-0.25, 0.05) if rng.random() < 0.05 else rng.normal(0, 0.015)
    tilt = rng.normal(0, 0.15 if rng.random() < 0.2 else 0.03) * EM / max(box[2], 3 * EM)
    matrix = np.array([[aspect, slant, -slant * BASELINE], [tilt, 1, -tilt * ink.shape[1] / 2]])
    size = math.ceil(ink.shape[1] * aspect), HEIGHT
    left, top, width, height = cv2.boundingRect((cv2.warpAffine(ink, matrix, size) > 0.1).view(np.uint8))
    margins = rng.random(4) ** 2 * 0.5 * max(height, EM / 2) * (1 if rng.random() < 0.6 else 0.3)
    # A box that was drawn by hand sometimes shaves the letters.
    before, above, after, below = np.rint(margins - (rng.random(4) < 0.1) * min(width, height) / 25).astype(int)
    matrix[:, 2] -= left - before, top - above
    return cv2.warpAffine(page, matrix, (max(width + before + after, 2), max(height + above + below, 2)))


def _spread_or_erode(page: Plane, amount: float, rng: Generator) -> Plane:
    """Blur, add noise and threshold, as in Baird's model of defects. A low threshold makes strokes bolder."""
    blurred = cv2.GaussianBlur(page, (0, 0), rng.uniform(0.5, 1.3))
    # The threshold follows the strokes' own strength, so that a light face does not vanish.
    strength = 1.15 * float((blurred * page).sum() / max(page.sum(), 1e-6)) + 1e-3
    roughness = rng.uniform(0, 0.7) ** 2 * (smooth_noise(page.shape, rng.uniform(1, 2.5), rng) - 0.5)
    threshold = 0.5 + amount * rng.uniform(-0.33, 0.22)
    level = blurred / strength
    return np.clip((level + roughness * np.minimum(6 * level, 1) - threshold) * 2 / min(threshold, 0.5) + 0.5, 0, 1)


def _add_specks(page: Plane, rng: Generator) -> Plane:
    if rng.random() < 0.2:
        for x, y in (rng.random((1 + rng.poisson(page.shape[1] / 200), 2)) * page.shape[::-1]).astype(int).tolist():
            axes = rng.choice(3, 2, p=(0.4, 0.45, 0.15)).tolist()
            cv2.ellipse(page, (x, y), axes, rng.uniform(0, 180), 0, 360, (rng.uniform(0.5, 1),), -1)
    return page


def _binarise(page: Plane, rng: Generator) -> UInt8[np.ndarray, "h w"]:
    """Scan in black and white, as a fax or an archive's scanner does."""
    page = _shrink(page, min(rng.uniform(0.6, 1.5), 1))
    noise = rng.uniform(0, 0.1) * rng.standard_normal(page.shape, np.float32)
    return np.where(page + noise > rng.uniform(0.33, 0.5) * page.max(), 0, 255).astype(np.uint8)


def _put_on_paper(page: Plane, rng: Generator) -> Plane:
    """Return shades from 0 to 255: of ink, of paper with its grain and what shows through it, and of uneven light."""
    paper = 255 - 110 * rng.random() ** 3
    contrast = paper * (1 - 0.72 * rng.random() ** 2)
    if rng.random() < 0.1:
        page = np.maximum(page, rng.uniform(0.05, 0.22) * cv2.GaussianBlur(cv2.flip(page, -1), (0, 0), 1))
    if rng.random() < 0.3:
        page = page + rng.uniform(0, 0.22) * smooth_noise(page.shape, rng.uniform(1, 8), rng)
    shades = paper - contrast * page
    if rng.random() < 0.3:
        shades *= 1 - rng.uniform(0, 0.4) * contrast / 255 * smooth_noise(page.shape, 3 * len(page), rng)
    return shades


def _photograph(shades: Plane, scale: float, rng: Generator) -> UInt8[np.ndarray, "h w"]:
    """Add a lens's blur or a scanner's sharpening, sensor noise and JPEG's artefacts."""
    if (kind := rng.random()) < 0.4:
        sigma_x, sigma_y = 0.3 + rng.uniform(0.1, 1.3) * scale * rng.uniform(0.6, 1, 2)
        shades = cv2.GaussianBlur(shades, (0, 0), sigma_x, sigmaY=sigma_y)
    elif kind < 0.5:
        shades = shades + rng.uniform(0.3, 1.2) * (shades - cv2.GaussianBlur(shades, (0, 0), 1.2))
    if rng.random() < 0.5:
        shades = shades + 0.07 * rng.random() ** 2 * np.ptp(shades) * rng.standard_normal(shades.shape, np.float32)
    line = shades.clip(0, 255).astype(np.uint8)
    if rng.random() < 0.5:
        _, content = cv2.imencode(".jpg", line, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 90))])
        return np.asarray(cv2.imdecode(content, cv2.IMREAD_GRAYSCALE))
    return line


def _shrink(page: Plane, scale: float) -> Plane:
    size = [max(round(length * scale), 2) for length in page.shape[::-1]]
    return cv2.resize(page, size, interpolation=cv2.INTER_AREA)
