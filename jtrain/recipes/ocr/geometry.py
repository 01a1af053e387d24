"""How an image becomes the model's input."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Int
from ml_collections import ConfigDict
from PIL import Image, ImageOps

from jtrain.data.image_scan import UNCROPPED, Crop
from jtrain.data.source import Example
from jtrain.recipes.ocr import ink
from jtrain.recipes.ocr.defaults import is_compact


@dataclasses.dataclass(frozen=True)
class Geometry:
    mode: str
    height: int
    min_width: int
    max_width: int
    width_step: int
    stretch: float
    mirror: bool

    @classmethod
    def of(cls, config: ConfigDict, stretch: float = 1.0) -> "Geometry":
        data = config.data
        mode = "L" if is_compact(config) else "RGB"
        return cls(mode, data.height, data.min_width, data.max_width, data.width_step, stretch, data.right_to_left)

    def natural_widths(self, sizes: Int[np.ndarray, "*n 2"]) -> Int[np.ndarray, "*n"]:
        """Return the widths that images of these (width, height) have at the model's height."""
        return sizes[..., 0].astype(np.int64) * self.height // np.maximum(sizes[..., 1], 1)

    def widths(self, sizes: Int[np.ndarray, "*n 2"]) -> Int[np.ndarray, "*n"]:
        """Return the widths at which the model sees them."""
        stepped = -(-self.natural_widths(sizes) // self.width_step) * self.width_step
        return np.ceil(np.clip(stepped, self.min_width, self.max_width) * self.stretch).astype(int)

    def too_wide(self, natural_width: int) -> str:
        return (
            f"is {natural_width:,} px wide at height {self.height}, past the limit of {self.max_width:,}; "
            "split the line, or raise data.max_width"
        )

    def resize(self, image: Image.Image) -> Image.Image:
        size = int(self.widths(np.array(image.size))), self.height
        line = image.convert(self.mode).resize(size, Image.Resampling.LANCZOS)
        return ImageOps.mirror(line) if self.mirror else line


def crop_of(config: ConfigDict) -> Crop:
    straighten = config.data.straighten
    if not (config.data.trim or straighten):
        return UNCROPPED
    return Crop(", straightened" if straighten else ", trimmed", functools.partial(ink.trim, straighten=straighten))


def as_example(line: Image.Image, padded_width: int) -> Example:
    pixels = np.zeros((line.height, padded_width, len(line.getbands())), np.uint8)
    pixels[:, : line.width] = np.atleast_3d(np.asarray(line))
    return {"image": pixels, "width": np.array(line.width, np.int32)}


def prediction_width(width: int) -> int:
    """Round up to 64, 96, 128, 192, 256 and so on: a fixed ladder, whose programs stay in the compilation cache."""
    power = max(64, 1 << (width - 1).bit_length())
    return power * 3 // 4 if 64 <= power * 3 // 4 >= width else power
