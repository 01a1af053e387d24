"""Converting a DICOM image to the 8-bit pixels that a viewer would show. This module needs the `dicom` extra."""

import io

import numpy as np
import pydicom
from jaxtyping import Float, UInt8
from pydicom import pixels


def read(content: bytes) -> pydicom.Dataset:
    """Parse the bytes of a DICOM file."""
    dataset = pydicom.dcmread(io.BytesIO(content))
    # Some devices write an empty tag, or a window width of 0, to mean that the tag is absent.
    for tag in ("RescaleSlope", "VOILUTFunction", "WindowWidth"):
        if tag in dataset and not dataset.get(tag):
            delattr(dataset, tag)
    # Others write a lookup table with nothing in it.
    for tag in ("ModalityLUTSequence", "VOILUTSequence"):
        if tables := [x for x in dataset.get(tag) or () if x.get("LUTDescriptor") and x.get("LUTData")]:
            setattr(dataset, tag, tables)
        elif tag in dataset:
            delattr(dataset, tag)
    if "RescaleSlope" in dataset and dataset.get("RescaleIntercept") is None:
        dataset.RescaleIntercept = 0
    return dataset


def to_uint8(dataset: pydicom.Dataset) -> UInt8[np.ndarray, "h w *rgb"]:
    """Apply the file's rescaling, then its first lookup table or window. In the result, 0 is always black."""
    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, dataset)
    if stored.ndim == 3:
        brightness = stored / np.iinfo(stored.dtype).max
    else:
        brightness = _apply_window(pixels.apply_modality_lut(stored, dataset), dataset)
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        brightness = 1 - brightness
    return np.rint(255 * brightness.clip(0, 1)).astype(np.uint8)


def _apply_window(values: Float[np.ndarray, "h w"], dataset: pydicom.Dataset) -> Float[np.ndarray, "h w"]:
    """Scale values so that black is 0 and white is 1. With no lookup table or window, use the image's own range."""
    if dataset.get("VOILUTSequence"):
        bits = dataset.VOILUTSequence[0].LUTDescriptor[2]
        return pixels.apply_voi(np.rint(values).astype(np.int32), dataset) / (2**bits - 1)
    if dataset.get("WindowCenter") is not None and dataset.get("WindowWidth") is not None:
        # pydicom's output range depends on the file, so find it by windowing the two infinities.
        black, white = pixels.apply_windowing(np.array([-np.inf, np.inf]), dataset)
        values = pixels.apply_windowing(values, dataset)
    else:
        black, white = float(values.min()), float(values.max())
    return (values - black) / (white - black or 1)
