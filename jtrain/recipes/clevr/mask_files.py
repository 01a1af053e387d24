"""Predicted masks as picture files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from jtrain.core.recipe import Infer
from jtrain.data.images import encode_png
from jtrain.data.source import Example
from jtrain.data.vocabulary import Vocabulary
from jtrain.recipes.clevr import masks, overlays, programs
from jtrain.recipes.clevr.metrics import Row
from jtrain.recipes.clevr.tokens import padded
from jtrain.runs.outputs import Outputs, file_stem


class MaskWriter:
    def __init__(self, folder: Outputs, each_module: bool, functions: Vocabulary, infer: Infer) -> None:
        self._folder, self._each_module, self._functions, self._infer = folder, each_module, functions, infer

    def __call__(self, row: Row, example: Example, result: Example, photo: Image.Image | None) -> Row:
        # The checksum keeps apart two expressions about one image, and images of one name in two folders.
        identity = example["image"].tobytes() + ascii((row.get("question"), row["program"])).encode()
        name = file_stem(Path(str(row["input"])).stem, identity)
        region = _region(result, photo)
        written: Row = {
            "area": float(region.mean()),
            "mask": self._write(f"{name}-mask", Image.fromarray(region)),
            "overlay": self._write(name, overlays.show_region(photo, region)),
        }
        if not self._each_module:
            return written
        # What a module puts out is what the program below it gives alone.
        trees = [*_inner_first(programs.parse(programs.read_program(row["program"])))]
        results = self._infer(
            [{"image": example["image"], "program": padded(x.prefix(), self._functions)} for x in trees]
        )
        pictures = (overlays.show_region(photo, _region(own, photo)) for own in results)
        files = (self._write(f"{name}-{step:02}", picture) for step, picture in enumerate(pictures))
        return written | {
            "modules": [{"function": x.token, "overlay": file} for x, file in zip(trees, files, strict=True)]
        }

    def _write(self, name: str, picture: Image.Image) -> str | None:
        return self._folder.write(f"{name}.png", encode_png(picture))


def _region(result: Example, photo: Image.Image | None) -> masks.Region:
    return np.greater(masks.resize(result["margin"], photo.size[::-1]) if photo else result["margin"], 0)


def _inner_first(tree: programs.Tree) -> Iterator[programs.Tree]:
    for branch in tree.inputs:
        yield from _inner_first(branch)
    yield tree
