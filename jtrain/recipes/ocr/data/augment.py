"""Data augmentation for text lines. No transform cuts off any ink, so the label stays true."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from jtrain.recipes.ocr.config import AugmentConfig
from jtrain.recipes.ocr.data import ink


def augment(line: Image.Image, config: AugmentConfig, widths: range, rng: Generator) -> Image.Image:
    """Return a randomly changed line of the same height. Its width is either unchanged or within `widths`."""
    if config.colour:
        line = _jitter_colour(line, config.colour, rng)
    if config.zoom > 1:
        line = _zoom(line, rng.uniform(1 / config.zoom, config.zoom))
    if config.vietocr:
        for probability, transform in _VIETOCR:
            line = transform(line, rng) if rng.random() < probability else line
    if config.distort and rng.random() < config.distort:
        line = _distort(line, widths, rng)
    if rng.random() < config.warp:
        line = _warp(line, widths, rng)
    return line


def _jitter_colour(line: Image.Image, amount: float, rng: Generator) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        line = enhancer(line).enhance(rng.uniform(1 - amount, 1 + amount))
    if line.mode != "RGB":
        return line
    hue, saturation, value = line.convert("HSV").split()
    turned = ((np.arange(256) + round(255 * rng.uniform(-amount, amount))) % 256).tolist()
    return Image.merge("HSV", (hue.point(turned), saturation, value)).convert("RGB")


def _zoom(line: Image.Image, factor: float) -> Image.Image:
    """Scale the content about the centre, keeping the image's size."""
    centre = np.array(line.size) / 2
    grey = np.asarray(line.convert("L"), np.float32)
    contrast = np.abs(grey - np.median(grey))
    rows, columns = np.nonzero(contrast > 0.1 * contrast.max())
    if len(rows):
        # Enlarge only as far as the blank margins allow.
        reach = np.abs(np.stack([columns, rows], axis=1) + 0.5 - centre).max(0) + 0.5
        factor = min(factor, (centre / reach).min())
    return _affine_transform(line, line.size, np.eye(2) * factor, centre * (1 - factor))


def _warp(line: Image.Image, widths: range, rng: Generator) -> Image.Image:
    """Apply a random shear, tilt, margin and width, and blur a fifth of the lines."""
    width, height = line.size
    slant, tilt = rng.uniform(-0.15, 0.15), rng.uniform(-0.1, 0.1) * height / max(width, 3 * height)
    skew = np.array([[1, slant], [tilt, 1]])
    corners = np.array([[0, 0], [width, 0], [0, height], [width, height]]) @ skew.T
    before, after = rng.random((2, 2)) ** 2 * height * (0.15, 0.1)
    low, high = corners.min(0) - before, corners.max(0) + after
    new_width = _jitter_width(width, widths, rng)
    scale = (new_width, height) / (high - low)
    line = _affine_transform(line, (new_width, height), scale[:, None] * skew, -low * scale)
    return line.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1) * height / 32)) if rng.random() < 0.2 else line


def _distort(line: Image.Image, widths: range, rng: Generator) -> Image.Image:
    """Imitate another writer: give each vertical strip its own slant, height and width, and vary the stroke weight."""
    width, height = line.size
    strips = max(round(width / height), 1)
    xs = np.linspace(0, width, strips + 1)
    lean = (rng.uniform(-0.35, 0.35) + rng.normal(0, 0.08, strips + 1)).clip(-0.45, 0.45) * height / 2
    xs[[0, -1]] += np.abs(lean[[0, -1]]) * (-1, 1)
    lean[1:-1] *= min(width / strips / height, 1)
    # A strip's upper and lower edges may move inwards only as far as the ink near them allows.
    tops, bottoms = ink.column_extents(ink.find_ink(line))
    near = np.abs(np.arange(width) - xs[:, None]) <= np.diff(xs).max() + height / 2
    top, bottom = (rng.normal(0, 0.06, (2, 1)) + rng.normal(0, 0.05, (2, strips + 1))).clip(-0.2, 0.2) * height
    top = np.minimum(top, np.where(near, tops, np.inf).min(1))
    bottom = np.maximum(height + bottom, np.where(near, bottoms, -np.inf).max(1))
    shares = np.r_[0, np.cumsum(np.exp(rng.normal(0, 0.12, strips)))]
    edges = np.rint(shares / shares[-1] * _jitter_width(width, widths, rng))
    line = ink.resample(line, edges, height, np.column_stack([xs + lean, top]), np.column_stack([xs - lean, bottom]))
    # A gamma curve shifts the soft edges of strokes, which makes them bolder or thinner.
    curve = np.rint(255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.5, 0.7))).astype(int)
    return line.point(curve.tolist() * len(line.getbands()))


def _jitter_width(width: int, widths: range, rng: Generator) -> int:
    """Scale a width by up to about 20% either way, within `widths`."""
    return max(min(round(width * np.exp(rng.uniform(-0.2, 0.2))), widths.stop - 1), widths.start)


def _affine_transform(
    line: Image.Image, size: tuple[int, int], matrix: Float[np.ndarray, "2 2"], offset: Float[np.ndarray, " 2"]
) -> Image.Image:
    """Move each point p to `matrix @ p + offset`, and fill what is uncovered with the background colour."""
    inverse = np.linalg.inv(matrix)
    coefficients = np.column_stack([inverse, -inverse @ offset]).ravel().tolist()
    background = ink.background_colour(line)
    return line.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR, fillcolor=background)


def _motion_blur(line: Image.Image, rng: Generator) -> Image.Image:
    kernel, end = np.zeros(9), int(rng.integers(4))
    kernel[[end, 4, 8 - end]] = 1  # Horizontal, vertical or diagonal.
    return line.filter(ImageFilter.Kernel((3, 3), kernel.tolist()))


def _brightness_contrast(line: Image.Image, rng: Generator) -> Image.Image:
    levels = np.arange(256) * rng.uniform(0.8, 1.2) + 255 * rng.uniform(-0.2, 0.2)
    return line.point(np.rint(levels.clip(0, 255)).astype(int).tolist() * len(line.getbands()))


def _perspective(line: Image.Image, rng: Generator) -> Image.Image:
    """Move the corners outwards at random. VietOCR's move inwards, which can cut off the first or last letter."""
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    moved = (corners + (2 * corners - 1) * np.abs(rng.normal(0, rng.uniform(0.01, 0.05), (4, 2)))) * line.size
    return ink.resample(line, np.array([0, line.width]), line.height, moved[:2], moved[2:])


def _random_stroke(line: Image.Image, rng: Generator) -> Image.Image:
    start, end = rng.random((2, 2)) * line.size
    colour, thickness = tuple(rng.integers(256, size=len(line.getbands())).tolist()), int(rng.integers(1, 5))
    length = float(np.linalg.norm(end - start))
    mark, period = [(length, length + 1), (10, 20), (thickness, 10)][rng.integers(3)]  # Solid, dashed or dotted.
    line = line.copy()
    for along in np.arange(0, length, period):
        ends = start + np.outer([along, min(along + mark, length)], (end - start) / length)
        ImageDraw.Draw(line).line(ends.ravel().tolist(), colour, thickness)
    return line


# VietOCR's transforms in its order, each with its probability.
_VIETOCR: tuple[tuple[float, Callable[[Image.Image, Generator], Image.Image]], ...] = (
    (0.2, lambda line, _: ImageOps.invert(line)),
    (0.2, lambda line, rng: _jitter_colour(line, 0.2, rng)),
    (0.2, _motion_blur),
    (0.2, _brightness_contrast),
    (0.5, _perspective),
    (0.5, _random_stroke),
)
