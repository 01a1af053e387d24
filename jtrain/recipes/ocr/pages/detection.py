"""Finds the lines on a page with PP-OCRv6's text detector, which RapidOCR's package carries."""

import functools
import importlib.resources
import os
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageOps

from jtrain.errors import InputError, name_extra
from jtrain.recipes.ocr.pages.xml_files import MAX_LINES

Boxes = Float[np.ndarray, "n 4 2"]
"""The corners of each box, clockwise from its top left."""

_MODEL = "models/PP-OCRv6_det_small.onnx"
_MAX_SIDE, _MIN_SIDE = 2000, 736


def detect_boxes(page: Image.Image) -> Boxes:
    scale = min(_MAX_SIDE / max(page.size), 1)
    small = page.resize([max(round(side * scale), 1) for side in page.size], Image.Resampling.LANCZOS).convert("RGB")
    # The detector enlarges a page until its shorter side has 736 px, which would make a narrow strip enormous.
    least = min(max(small.size) // 2, _MIN_SIDE)
    paper = tuple(np.median(np.asarray(small)[::8, ::8], axis=(0, 1)).astype(int).tolist())
    padded = ImageOps.expand(small, (0, 0, max(least - small.width, 0), max(least - small.height, 0)), paper)
    if min(padded.size) < 32:
        return np.zeros((0, 4, 2))
    found = _detector()(np.ascontiguousarray(np.asarray(padded)[..., ::-1])).boxes  # It expects blue first.
    return np.zeros((0, 4, 2)) if found is None else (found / scale).clip(0, page.size)


@functools.cache
def _detector() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this when it is imported.
    try:
        import onnxruntime  # noqa: F401
        from rapidocr import RapidOCR
    except ImportError:
        raise InputError(f"Finding the lines on a page needs {name_extra('pages')}") from None
    # Naming the model's file keeps RapidOCR from downloading one.
    model = str(importlib.resources.files("rapidocr") / _MODEL)
    keys = {"Det.model_path": model, "Det.max_candidates": MAX_LINES, "Global.log_level": "error"}
    return RapidOCR(
        params=keys | {"Global.use_cls": False, "Global.use_rec": False, "Global.use_preprocess_img": False}
    )
