"""Random changes to a line that never cut off its text."""

import dataclasses

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageEnhance, ImageFilter


@dataclasses.dataclass(frozen=True)
class Augmentation:
    warp: float
    """The share of lines that are slanted, tilted, restretched and sometimes blurred."""
    colour: float
    """How far brightness, contrast, saturation and hue may move."""
    zoom: float
    """The most by which a line is enlarged or shrunk about its centre."""

    def __call__(self, line: Image.Image, widths: range, rng: np.random.Generator) -> Image.Image:
        """Return a line of the same height, whose width is unchanged or within `widths`."""
        if self.colour:
            line = _jitter_colour(line, self.colour, rng)
        if self.zoom > 1:
            line = _zoom(line, rng.uniform(1 / self.zoom, self.zoom))
        if rng.random() < self.warp:
            line = _warp(line, widths, rng)
        return line


def _jitter_colour(line: Image.Image, amount: float, rng: np.random.Generator) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        line = enhancer(line).enhance(rng.uniform(1 - amount, 1 + amount))
    if line.mode != "RGB":
        return line
    hue, saturation, value = line.convert("HSV").split()
    turned = ((np.arange(256) + round(255 * rng.uniform(-amount, amount))) % 256).tolist()
    return Image.merge("HSV", (hue.point(turned), saturation, value)).convert("RGB")


def _zoom(line: Image.Image, factor: float) -> Image.Image:
    centre = np.array(line.size) / 2
    grey = np.asarray(line.convert("L"), np.float32)
    contrast = np.abs(grey - np.median(grey))
    rows, columns = np.nonzero(contrast > 0.1 * contrast.max())
    if len(rows):
        # Enlarge only as far as the blank margins allow.
        reach = np.abs(np.stack([columns, rows], axis=1) + 0.5 - centre).max(0) + 0.5
        factor = min(factor, (centre / reach).min())
    return _map_affine(line, line.size, np.eye(2) * factor, centre * (1 - factor))


def _warp(line: Image.Image, widths: range, rng: np.random.Generator) -> Image.Image:
    width, height = line.size
    slant, tilt = rng.uniform(-0.15, 0.15), rng.uniform(-0.1, 0.1) * height / max(width, 3 * height)
    skew = np.array([[1, slant], [tilt, 1]])
    corners = np.array([[0, 0], [width, 0], [0, height], [width, height]]) @ skew.T
    before, after = rng.random((2, 2)) ** 2 * height * (0.15, 0.1)
    low, high = corners.min(0) - before, corners.max(0) + after
    new_width = max(min(round(width * np.exp(rng.uniform(-0.2, 0.2))), widths.stop - 1), widths.start)
    scale = (new_width, height) / (high - low)
    line = _map_affine(line, (new_width, height), scale[:, None] * skew, -low * scale)
    return line.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1) * height / 32)) if rng.random() < 0.2 else line


def _map_affine(
    line: Image.Image, size: tuple[int, int], matrix: Float[np.ndarray, "2 2"], offset: Float[np.ndarray, " 2"]
) -> Image.Image:
    """Move each point p to `matrix @ p + offset`, and fill what is uncovered with the paper's colour."""
    inverse = np.linalg.inv(matrix)
    coefficients = np.column_stack([inverse, -inverse @ offset]).ravel().tolist()
    border = np.atleast_3d(np.asarray(line))[[0, -1]].reshape(2 * line.width, -1)
    paper = tuple(np.sort(border, axis=0)[line.width].tolist())
    return line.transform(size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR, fillcolor=paper)
