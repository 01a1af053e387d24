"""What PAGE and ALTO have in common: a page with lines on it, and how each writes coordinates."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from lxml import etree

from jtrain.errors import BadInputError

Points = Float[np.ndarray, "n 2"]
"""The x and y of each point, from the page's top left corner."""

_MAX_POINTS = 10_000
_FORBIDDEN_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclasses.dataclass(frozen=True, eq=False)
class Line:
    """A line of text on a page."""

    id: str
    polygon: Points | None
    """Its outline, or None if it is the whole image."""
    baseline: Points | None = None
    text: str = ""
    region: int = 0
    """Lines of one paragraph or column have the same number."""
    source_line: int = 0
    """Where in its file it is described."""
    fault: str = ""
    """Why it cannot be cut out, if it cannot."""

    def scaled(self, factors: Sequence[float]) -> "Line":
        polygon, baseline = (None if x is None else x * factors for x in (self.polygon, self.baseline))
        return dataclasses.replace(self, polygon=polygon, baseline=baseline)


@dataclasses.dataclass(frozen=True, eq=False)
class Document:
    """A PAGE or ALTO file. Its lines are in reading order."""

    format: str
    root: etree._Element
    image_name: str
    size: tuple[float, float] | None
    """The page's width and height in the units of its coordinates, if it gives them."""
    lines: Sequence[Line]


def parse_points(written: str) -> Points:
    """Read `x,y x,y` or `x y x y`."""
    return as_points(written.replace(",", " ").split())


def as_points(numbers: object) -> Points:
    """Return coordinates, nested or flat, as points. Raise `BadInputError` if they are not."""
    try:
        points = np.array(numbers, float).reshape(-1, 2)
    except (ValueError, TypeError, OverflowError):
        points = np.full((1, 2), np.nan)
    if not (np.abs(points) < 1e9).all():
        raise BadInputError("has coordinates that are not pairs of numbers")
    if len(points) > _MAX_POINTS:
        raise BadInputError(f"has more than {_MAX_POINTS:,} points")
    return points


def parse_size(width: str | None, height: str | None) -> tuple[float, float] | None:
    """Return a page's size, or None if it is missing or zero, as some exports have it."""
    size = as_points([width or 0, height or 0])[0].tolist()
    return (size[0], size[1]) if min(size) > 0 else None


def box(left: float, top: float, right: float, bottom: float) -> Points:
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]], float)


def bounding_box(lines: Sequence[Line]) -> Points:
    points = np.concatenate([line.polygon for line in lines if line.polygon is not None])
    return box(*points.min(0), *points.max(0))


def whole_pixels(points: Points) -> list[list[int]]:
    """Both schemas forbid fractions or negative numbers somewhere."""
    return np.rint(points).clip(0).astype(int).tolist()


def xml_text(text: str) -> str:
    """Replace the control characters that XML cannot hold."""
    return _FORBIDDEN_IN_XML.sub("\N{REPLACEMENT CHARACTER}", text)


def add_child(parent: etree._Element, name: str, text: str | None = None, **attributes: object) -> etree._Element:
    """Append an element in its parent's namespace."""
    tag = etree.QName(etree.QName(parent).namespace, name)
    child = etree.SubElement(parent, tag, {key: xml_text(str(value)) for key, value in attributes.items()})
    child.text = text and xml_text(text)
    return child
