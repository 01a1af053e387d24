"""Captioned pictures, which recipes make and the report and the preview show."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import matplotlib
from PIL import Image, ImageDraw, ImageFont

FONT_FOLDER = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
PADDING_COLOUR = (170, 185, 205)

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Picture:
    image: Image.Image
    captions: Mapping[str, str]
    """Plain text under a heading each, such as {"Label": "Total"}."""
    below: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Longer texts, which the report sets under the image, one above the other."""


@dataclasses.dataclass(frozen=True)
class Gallery:
    title: str
    pictures: Sequence[Picture]


@functools.cache
def caption_font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONT_FOLDER / "DejaVuSans.ttf", size)


def spread(items: Sequence[Item], count: int) -> Sequence[Item]:
    return items[:: max(len(items) // count, 1)][:count]


def sample_and_worst(
    noun: str, items: Sequence[Item], score: Callable[[Item], float], draw: Callable[[Item], Picture], count: int
) -> list[Gallery]:
    """Return a gallery of items from all over, and one of those with the lowest scores."""
    chosen = {f"Sample {noun}": spread(items, count), f"Worst {noun}": sorted(items, key=score)[:count]}
    return [Gallery(title, [*map(draw, some)]) for title, some in chosen.items()]


def draw_sheet(galleries: Sequence[Gallery], min_width: int = 1200) -> Image.Image:
    """Lay galleries out on one page, left to right and top to bottom."""
    font = caption_font(14)
    gap, line_height = 12, 20
    width = max([min_width, *(picture.image.width + 2 * gap for gallery in galleries for picture in gallery.pictures)])
    placed: list[tuple[tuple[int, int], Image.Image | str]] = []
    bottom = 0
    for gallery in galleries:
        placed.append(((gap, bottom + gap), gallery.title))
        left, top = gap, bottom + gap + line_height + gap // 2
        for picture in gallery.pictures:
            captions = list(picture.captions.values())
            needed = max([picture.image.width, *(int(font.getlength(caption)) for caption in captions)])
            if left > gap and left + needed + gap > width:
                left, top = gap, bottom
            below = top + picture.image.height + 2
            placed.append(((left, top), picture.image))
            placed += [((left, below + row * line_height), caption) for row, caption in enumerate(captions)]
            left, bottom = left + needed + gap, max(bottom, below + len(captions) * line_height + gap)
    sheet = Image.new("RGB", (width, bottom), "#dfe6ee")
    for position, content in placed:
        if isinstance(content, str):
            ImageDraw.Draw(sheet).text(position, content, "#10305a", font)
        else:
            sheet.paste(content, position)
    return sheet
