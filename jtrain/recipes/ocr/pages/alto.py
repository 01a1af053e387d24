"""Reads and writes ALTO XML."""

import itertools
from collections.abc import Sequence

import numpy as np
from lxml import etree

from jtrain.errors import BadInputError
from jtrain.recipes.ocr.pages import document
from jtrain.recipes.ocr.pages.document import Document, Line, Points, add_child

_NAMESPACE = "http://www.loc.gov/standards/alto/ns-v4#"
_BOX = ("HPOS", "VPOS", "WIDTH", "HEIGHT")
_FILE_NAME = "{*}Description/{*}sourceImageInformation/{*}fileName"


def read(root: etree._Element) -> Document:
    if len(pages := root.findall("{*}Layout/{*}Page")) != 1:
        raise BadInputError(f"is ALTO with {len(pages)} pages; export a file for each page")
    size = document.parse_size(pages[0].get("WIDTH"), pages[0].get("HEIGHT"))
    if not size and (unit := root.findtext("{*}Description/{*}MeasurementUnit", "pixel").strip()) != "pixel":
        raise BadInputError(f"measures in {unit}, and does not give its page's size, so the scale is unknown")
    blocks = {block: number for number, block in enumerate(root.iter("{*}TextBlock"))}
    lines = [
        _read_line(x, number, blocks.get(x.getparent(), 0)) for number, x in enumerate(root.iter("{*}TextLine"), 1)
    ]
    return Document("alto", root, root.findtext(_FILE_NAME, "").strip(), size, lines)


def create(size: tuple[int, int], lines: Sequence[Line]) -> etree._Element:
    """Return a file in version 4.2 of the schema, with these lines and no text."""
    root = etree.Element(f"{{{_NAMESPACE}}}alto", nsmap={None: _NAMESPACE})
    add_child(description := add_child(root, "Description"), "MeasurementUnit", "pixel")
    add_child(add_child(description, "sourceImageInformation"), "fileName")
    page = add_child(add_child(root, "Layout"), "Page", ID="page", PHYSICAL_IMG_NR=1, WIDTH=size[0], HEIGHT=size[1])
    space = add_child(page, "PrintSpace", **_format_box(document.box(0, 0, *size)))
    for number, group in enumerate(([*group] for _, group in itertools.groupby(lines, lambda line: line.region)), 1):
        block = add_child(space, "TextBlock", ID=f"region_{number}", **_format_box(document.bounding_box(group)))
        for line in group:
            assert line.polygon is not None
            element = add_child(block, "TextLine", ID=line.id, **_format_box(line.polygon))
            if line.baseline is not None:
                element.set("BASELINE", _format(line.baseline))
            add_child(add_child(element, "Shape"), "Polygon", POINTS=_format(line.polygon))
            add_child(element, "String", CONTENT="")
    return root


def set_image(root: etree._Element, name: str) -> None:
    """A file that names no image is left so. Its image is found by the file's own name."""
    if (element := root.find(_FILE_NAME)) is not None:
        element.text = document.xml_text(name)


def set_texts(root: etree._Element, readings: Sequence[tuple[str, float] | None]) -> None:
    """Give each line its text and confidence, as one String, since the places of its words are not known."""
    for line, reading in zip(root.findall(".//{*}TextLine"), readings, strict=True):
        if reading:
            old = [*line.iterchildren("{*}String", "{*}SP", "{*}HYP")]
            kept = {name: line.get(name) for name in _BOX if name in line.attrib}
            kept |= {name: x.get(name) for x in old[:1] for name in ("ID", "STYLEREFS", "TAGREFS") if name in x.attrib}
            for child in old:
                line.remove(child)
            add_child(line, "String", CONTENT=reading[0], WC=f"{reading[1]:.4f}", **kept)


def _read_line(element: etree._Element, number: int, region: int) -> Line:
    name = element.get("ID") or f"line_{number}"
    words = (x.get("CONTENT", "").strip() for x in element.iterchildren("{*}String"))
    text = " ".join(filter(None, words)) + "".join(x.get("CONTENT", "") for x in element.iterchildren("{*}HYP"))
    text = text[:-1] + "-" if text.endswith("\N{SOFT HYPHEN}") else text  # At a line's end, a soft hyphen is printed.
    try:
        # Before version 4.2, BASELINE was one number, which says nothing of a slope.
        written = element.get("BASELINE", "").replace(",", " ")
        baseline = document.parse_points(written) if len(written.split()) > 2 else None
        return Line(name, _outline(element, baseline), baseline, text, region, element.sourceline)
    except BadInputError as error:
        return Line(name, None, None, text, region, element.sourceline, str(error))


def _outline(line: etree._Element, baseline: Points | None) -> Points:
    if (shape := line.find("{*}Shape/{*}Polygon")) is not None and shape.get("POINTS", "").strip():
        return document.parse_points(shape.get("POINTS"))
    if not all(map(line.get, _BOX)):
        raise BadInputError("has neither a polygon nor a box")
    (left, top), (width, height) = document.as_points([*map(line.get, _BOX)])
    if baseline is None or np.ptp(baseline[:, 0]) < width / 2 or np.ptp(baseline[:, 1]) > height * 0.9:
        return document.box(left, top, left + width, top + height)
    # The box of a sloping line takes in its neighbours. This is the tallest band along the baseline that fits in it.
    xs, ys = baseline[baseline[:, 0].argsort()].T
    columns = np.r_[left, xs[(xs > left) & (xs < left + width)], left + width]
    path = np.column_stack([columns, np.interp(columns, xs, ys)])
    above, below = np.array([0, top - ys.min()]), np.array([0, top + height - ys.max()])
    return np.concatenate([path + above, path[::-1] + below])


def _format(points: Points) -> str:
    return " ".join(f"{x} {y}" for x, y in document.whole_pixels(points))


def _format_box(points: Points) -> dict[str, str]:
    corners = np.array(document.whole_pixels(points))
    return dict(zip(_BOX, map(str, [*corners.min(0), *np.ptp(corners, axis=0)]), strict=True))
