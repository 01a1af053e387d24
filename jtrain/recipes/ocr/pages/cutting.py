"""Cuts a line out of a page: levels it, and fills what lies outside its polygon with the paper's shade."""

from collections.abc import Sequence

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image

from jtrain.errors import BadInputError
from jtrain.recipes.ocr.pages.document import Line, Points

Page = UInt8[np.ndarray, "h w *channels"]

_MAX_SIDE = 32_000  # OpenCV's `remap` counts in 16 bits.
_MARGIN = 2
_RIM = 3
"""The paper's shade is taken from so many pixels on each side of the outline."""
_STEEPEST_GUESS = np.tan(np.radians(30))


def fit_to_image(lines: Sequence[Line], size: tuple[float, float] | None, image: Image.Image) -> list[Line]:
    """Scale lines from a page of this size to its image, which may be a smaller copy or be measured in other units."""
    if not size:
        return list(lines)
    factors = image.width / size[0], image.height / size[1]
    if not 0.97 < factors[0] / factors[1] < 1.03:
        raise BadInputError(
            f"describes a page of {size[0]:g} x {size[1]:g}, but its image has {image.width} x {image.height} pixels; "
            "has that been turned or cropped?"
        )
    return [line.scaled(factors) for line in lines]


def cut_line(page: Page, line: Line) -> Image.Image:
    """Return a line's image, or raise `BadInputError`."""
    if line.fault:
        raise BadInputError(line.fault)
    if line.polygon is None:
        return Image.fromarray(page)
    corner = np.array(page.shape[1::-1])
    polygon = line.polygon if len(line.polygon) > 2 else line.polygon[:0]
    if not len(polygon) or cv2.contourArea(cv2.convexHull(polygon.clip(0, corner).astype(np.float32))) < 4:
        raise BadInputError("has a polygon with no area on the page")
    polygon = polygon.clip(0, corner)
    origin, end = (polygon.min(0) - _RIM).clip(0).astype(int), (polygon.max(0) + _RIM + 1).astype(int)
    patch = page[origin[1] : end[1], origin[0] : end[0]].copy()
    if np.hypot(*patch.shape[:2]) > _MAX_SIDE:
        raise BadInputError(f"is more than {_MAX_SIDE:,} pixels long")
    outline, blank = [np.rint(polygon - origin).astype(np.int32)], np.zeros(patch.shape[:2], np.uint8)
    # A tight polygon may hold more ink than paper, but its outline runs over paper.
    paper = np.median(patch[cv2.polylines(blank.copy(), outline, True, (1,), 2 * _RIM) > 0], axis=0).round()
    patch[cv2.fillPoly(blank, outline, (1,)) == 0] = paper
    baseline = None if line.baseline is None else line.baseline.clip(0, corner) - origin
    xs, ys = _sample_points(polygon - origin, baseline)
    level = cv2.remap(patch, xs, ys, cv2.INTER_CUBIC, borderValue=np.resize(paper, 3).tolist())
    return Image.fromarray(level)


def _sample_points(polygon: Points, baseline: Points | None) -> Float[np.ndarray, "2 h w"]:
    """Return the x and y on the page of each pixel of the levelled line.

    The line is turned to its overall direction. Then each column is shifted, to straighten what the baseline bends.
    """
    if baseline is None or np.hypot(*(baseline[-1] - baseline[0])) < 1:
        baseline = np.array([[0, 0], _long_side(polygon)])
    along = (baseline[-1] - baseline[0]) / np.hypot(*(baseline[-1] - baseline[0]))
    # Right-to-left text often has its baseline drawn backwards, and is not upside down.
    along = -along if along[0] < -abs(along[1]) else along
    axes = np.array([along, [-along[1], along[0]]])
    outline, path = polygon @ axes.T, baseline @ axes.T
    path_x, path_y = (path[path[:, 0].argsort()] - [0, path[0, 1]]).T
    # An edge may come closest to the baseline between its corners.
    edges = np.linspace(outline, np.roll(outline, 1, 0), 9).reshape(-1, 2)
    heights = edges[:, 1] - np.interp(edges[:, 0], path_x, path_y)
    columns, rows = (
        np.arange(round(x.min()) - _MARGIN, round(x.max()) + _MARGIN + 1) for x in (outline[:, 0], heights)
    )
    if len(rows) > _MAX_SIDE:
        raise BadInputError("has a baseline that does not fit its polygon")
    across = rows[:, None] + np.interp(columns, path_x, path_y)
    return np.stack([columns * axes[0, axis] + across * axes[1, axis] for axis in (0, 1)]).astype(np.float32)


def _long_side(polygon: Points) -> Float[np.ndarray, " 2"]:
    """Guess the direction of a line that has no baseline. A steep one is left as it stands."""
    corners = cv2.boxPoints(cv2.minAreaRect(polygon.astype(np.float32)))
    short, long = sorted(np.diff(corners[:3], axis=0), key=lambda side: np.hypot(*side))
    # A ragged outline fits a tilted rectangle a little better by chance.
    is_clear = len(polygon) == 4 or np.hypot(*long) * np.hypot(*short) < 0.88 * np.ptp(polygon, axis=0).prod()
    return long if is_clear and abs(long[1]) < _STEEPEST_GUESS * abs(long[0]) else np.array([1.0, 0.0])
