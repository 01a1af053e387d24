"""Image files, read as a person sees them."""

import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jtrain.data.folders import find_files
from jtrain.errors import name_extra

MAX_PIXELS = 64_000_000
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".jp2"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".dcm", ".dicom"),
)
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "JPEG2000", "PPM")

# Our own limit is lower than Pillow's, and is an error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class ImageError(Exception):
    """Why an image cannot be used, in words that follow its name."""


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ImageError(f"cannot be read ({error.strerror})") from None


def decode(content: bytes) -> Image.Image:
    """Return an upright 8-bit image, grey or RGB."""
    too_large = ImageError(f"has more than {MAX_PIXELS:,} pixels, the most that jtrain reads; scale it down")
    try:
        if content[128:132] == b"DICM":
            return _decode_dicom(content, too_large)
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        image.load()
        return as_seen(image)
    except UnidentifiedImageError:
        raise ImageError(f"is not an image in a known format ({', '.join(_FORMATS)}, DICOM)") from None
    except Image.DecompressionBombError:
        raise too_large from None
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers, EXIF's above all, fail in many ways.
        raise ImageError(f"is damaged ({error})") from None


def _decode_dicom(content: bytes, too_large: ImageError) -> Image.Image:
    try:
        from jtrain.data import dicom
    except ImportError:
        raise ImageError(f"is DICOM, which needs {name_extra('dicom')}") from None
    dataset = dicom.read(content)
    if "PixelData" not in dataset or int(dataset.get("NumberOfFrames") or 1) != 1:
        raise ImageError("is DICOM, but does not hold exactly one image")
    if dataset.Rows * dataset.Columns > MAX_PIXELS:
        raise too_large
    try:
        return Image.fromarray(dicom.as_displayed(dataset))
    except RuntimeError as error:
        raise ImageError(f"is DICOM that pydicom cannot decompress ({' '.join(str(error).split())})") from None


def as_seen(image: Image.Image) -> Image.Image:
    """Apply the EXIF rotation, scale deep pixels to 8 bits, and lay anything transparent on white."""
    zero_is_white = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips these at 255, which turns a 16-bit scan white.
        pixels = np.asarray(image)
        white = _white_level(pixels)
        grey = np.rint(np.clip(pixels / white, 0, 1) * 255).astype(np.uint8)
        grey = 255 - grey if zero_is_white else grey  # Pillow inverts such a TIFF only up to 8 bits.
        return Image.fromarray(np.where(pixels == image.info.get("transparency"), np.uint8(255), grey))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _white_level(pixels: np.ndarray) -> int:
    """Scanners and X-ray detectors put 10 to 15 bits in a 16-bit file, which would be all but black at face value."""
    if pixels.dtype.kind == "f" and pixels.max() <= 255:
        return 1 if pixels.max() <= 1 else 255
    was_widened_from_8_bits = not (pixels % 257).any()
    return 2 ** (16 if was_widened_from_8_bits else min(max(int(pixels.max()).bit_length(), 8), 16)) - 1


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def find_images(folder: str) -> Iterator[str]:
    return find_files(folder, SUFFIXES)
