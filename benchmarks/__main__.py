"""python -m benchmarks [NAME...] [--json] [--run RUN]"""

import argparse
import json
from collections.abc import Callable
from typing import Any

from benchmarks import (
    caption_train,
    classify_train,
    clevr_probe,
    clevr_train,
    csg,
    layout_train,
    ocr_tesseract,
    ocr_train,
)

BENCHMARKS: dict[str, Callable[[argparse.Namespace], dict[str, Any]]] = {
    "ocr_train": lambda _: ocr_train.run(),
    "ocr_tesseract": lambda options: ocr_tesseract.run(options.run),
    "classify_train": lambda _: classify_train.run(),
    "caption_train": lambda _: caption_train.run("caption_clotho"),
    "caption_scst": lambda _: caption_train.run("caption_clotho_scst"),
    "clevr_generator": lambda _: clevr_train.run("generator"),
    "clevr_engine": lambda _: clevr_train.run("engine"),
    "clevr_probe": lambda _: clevr_probe.run(),
    "layout_train": lambda _: layout_train.run(),
    "csg_train": lambda _: csg.train(),
    "csg_render": lambda _: csg.render(),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time jtrain beside its peers.")
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each benchmark")
    parser.add_argument("--run", help="a trained ocr_print run for ocr_tesseract; by default it trains one, once")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    for name in options.names or BENCHMARKS:
        result = {"name": name} | BENCHMARKS[name](options)
        table = "\n".join(f"{key:<20} {value}" for key, value in result.items())
        print(json.dumps(result) if options.json else table, flush=True)


if __name__ == "__main__":
    main()
