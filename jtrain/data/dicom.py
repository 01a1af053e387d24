"""A DICOM image as a viewer shows it. This module needs the `dicom` extra."""

import io

import numpy as np
import pydicom
from jaxtyping import Float, UInt8
from pydicom import pixels


def read(content: bytes) -> pydicom.Dataset:
    dataset = pydicom.dcmread(io.BytesIO(content))
    # Devices write these tags empty, or the width as 0, to say that there is none.
    for tag in ("RescaleSlope", "VOILUTFunction", "WindowWidth"):
        if tag in dataset and not dataset.get(tag):
            delattr(dataset, tag)
    return dataset


def as_displayed(dataset: pydicom.Dataset) -> UInt8[np.ndarray, "h w *rgb"]:
    """Apply the rescaling, then the file's first lookup table or window, and make the high values white."""
    stored = dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        stored = pixels.apply_color_lut(stored, dataset)
    if stored.ndim == 3:
        shades = stored / np.iinfo(stored.dtype).max
    else:
        shades = _apply_window(pixels.apply_modality_lut(stored, dataset), dataset)
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        shades = 1 - shades
    return np.rint(255 * shades.clip(0, 1)).astype(np.uint8)


def _apply_window(values: Float[np.ndarray, "h w"], dataset: pydicom.Dataset) -> Float[np.ndarray, "h w"]:
    if dataset.get("VOILUTSequence"):
        bits = dataset.VOILUTSequence[0].LUTDescriptor[2]
        return pixels.apply_voi(np.rint(values).astype(np.int32), dataset) / (2**bits - 1)
    if dataset.get("WindowCenter") is not None and dataset.get("WindowWidth") is not None:
        # pydicom's output range depends on the file, so it is asked what it makes of the extremes.
        black, white = pixels.apply_windowing(np.array([-np.inf, np.inf]), dataset)
        values = pixels.apply_windowing(values, dataset)
    else:
        black, white = float(values.min()), float(values.max())
    return (values - black) / (white - black or 1)
