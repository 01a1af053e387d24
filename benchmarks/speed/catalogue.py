"""The benchmarks by name."""

import pkgutil
from typing import Any

from benchmarks.support import exclusive
from benchmarks.support.options import Options
from benchmarks.support.processor import processor

# Each is imported only in its own process, so that the others add nothing to its memory.
BENCHMARKS: dict[str, tuple[Any, ...]] = {
    "ocr_train": ("ocr:train",),
    "ocr_predict": ("ocr:predict", 16),
    "ocr_latency": ("ocr:predict", 1),
    "ocr_end_to_end": ("ocr:end_to_end",),
    "ppocr_train": ("ppocr:train",),
    "ppocr_predict": ("ppocr:predict",),
    "classify_train": ("classify_train:densenet",),
    "vit_train": ("classify_train:vit",),
    "caption_train": ("caption_train:run", "caption_clotho"),
    "caption_scst": ("caption_train:run", "caption_clotho_scst"),
    "clevr_generator": ("clevr_train:run", "generator"),
    "clevr_engine": ("clevr_train:run", "engine"),
    "layout_train": ("layout_train:run",),
    "csg_train": ("csg:train",),
    "csg_render": ("csg:render",),
    "input": ("input_speed:run",),
    "clevr_probe": ("clevr_probe:run",),
    "ocr_tesseract": ("ocr_tesseract:run",),
    "ocr_page_speed": ("ocr_page_speed:run",),
    "device_scaling": ("scaling:run",),
}


def measure(name: str, options: Options) -> dict[str, Any]:
    import jax

    from benchmarks.support import measures

    exclusive.share()
    function, *arguments = BENCHMARKS[name]
    result = {"name": name} | pkgutil.resolve_name(f"benchmarks.speed.{function}")(options, *arguments)
    if "gflop" in result:
        result["matmul_gflops"] = rate = round(measures.matmul_gflops(options.precision))
        for side in ("ours", "peer"):
            result[f"{side}_matmul_share"] = round(result["gflop"] / result[f"{side}_seconds"] / rate, 3)
    ours = f"jax {jax.__version__} on {jax.devices()[0].device_kind}"
    return result | {"precision": options.precision, "ours": ours, "processor": processor()}
