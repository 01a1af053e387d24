"""Masks and letters, drawn over the images that they belong to."""

import numpy as np
from jaxtyping import Float, Int
from PIL import Image, ImageDraw, ImageFilter

from jtrain.recipes.clevr.letters import ALPHABET
from jtrain.recipes.clevr.masks import Region
from jtrain.runs.pictures import caption_font


def show_region(photo: Image.Image | None, region: Region) -> Image.Image:
    """Darken all but the region and outline it, which leaves the colours of its objects as they are."""
    photo = photo.convert("RGB") if photo else Image.new("RGB", region.shape[::-1], "silver")
    inside = Image.fromarray(region).convert("L").resize(photo.size, Image.Resampling.NEAREST)
    shown = photo.point(lambda level: level * 0.4)
    shown.paste("white", mask=inside.filter(ImageFilter.MaxFilter(3)))
    shown.paste(photo, mask=inside)
    return shown


def show_letters(photo: Image.Image, ids: Int[np.ndarray, " n"], places: Float[np.ndarray, "n 2"]) -> Image.Image:
    shown, font = photo.convert("RGB"), caption_font(13)
    for index, (x, y) in zip(ids[ids > 0], places * photo.size, strict=False):
        ImageDraw.Draw(shown).text(
            (x, y), ALPHABET[index - 1], "white", font, "mm", stroke_width=1, stroke_fill="black"
        )
    return shown
