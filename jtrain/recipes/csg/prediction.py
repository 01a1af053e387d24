"""Programs for a user's shapes."""

import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from jtrain.core.inference import infer_in_order
from jtrain.core.recipe import Infer
from jtrain.data.images import encode_png
from jtrain.data.source import Example
from jtrain.errors import InputError
from jtrain.recipes.csg import figures, language, renderer, sets
from jtrain.recipes.csg.openscad import to_openscad
from jtrain.recipes.csg.voxels import Framing, Shape, Solid
from jtrain.runs.outputs import Outputs, file_stem

Row = dict[str, Any]

_LONGEST_QUOTE = 200
_render = jax.jit(renderer.render, static_argnums=1)


def render_one(program: language.Program, grid: int) -> Solid:
    """Lengths are rounded up, so that few are compiled."""
    ends = np.tile(language.instructions()[language.STOP], (-len(program) % 8, 1))
    return np.asarray(_render(np.concatenate([program, ends])[None], grid))[0]


def describe(output: Example) -> Row:
    return {
        "program": language.spell(output["program"]),
        "iou": float(output["iou"]),
        "valid": bool(output["valid"]),
        "truncated": bool(output["truncated"]),
    }


@dataclasses.dataclass
class Predictor:
    framing: Framing
    outputs: Outputs | None

    def __call__(self, inputs: Iterable[Any], infer: Infer) -> Iterator[Row]:
        shapes = (shape for position, item in enumerate(inputs) for shape in self._expand(item, position))
        prepared = (((name, solid), solid if isinstance(solid, str) else {"solid": solid}) for name, solid in shapes)
        for (name, solid), output in infer_in_order(prepared, infer):
            answer = {"error": output} if isinstance(output, str) else self._answer(name, cast(Solid, solid), output)
            yield {"input": name} | answer

    def _answer(self, name: str, solid: Solid, output: Example) -> Row:
        row, program = describe(output), output["program"]
        if self.outputs:
            stem = file_stem(Path(name).name, os.fsencode(name) + solid.tobytes())
            panels = {"Input": solid, f"Output, IoU {row['iou']:.2f}": render_one(program, self.framing.grid)}
            row["figure"] = self.outputs.write(f"{stem}.png", encode_png(figures.draw_solids(panels)))
            row["scad"] = self.outputs.write(f"{stem}.scad", to_openscad(program).encode()) if row["valid"] else None
        return row

    def _expand(self, item: Any, position: int) -> Iterator[Shape]:
        if isinstance(item, np.ndarray):
            yield from self.framing.split(item, str(position))
        elif not isinstance(item, str | os.PathLike):
            raise InputError("An input must be a path, an array of voxels, or a program to render and recover.")
        elif re.match(r"\s*[a-zA-Z]{1,2}\s*\(", path := os.fspath(item)) and not os.path.exists(path):
            yield path[:_LONGEST_QUOTE], self._rendered(path)
        elif not (files := sets.list_files(path)):
            yield path, "holds no voxel files or programs"
        else:
            for file in files:
                if sets.is_expression_list(file):
                    lines = [*sets.read_expressions(file)] or [(1, "")]
                    yield from ((f"{file}:{number}", self._rendered(line)) for number, line in lines)
                else:
                    yield from self.framing.read(file)

    def _rendered(self, expression: str) -> Solid | str:
        try:
            solid = render_one(language.parse(expression), self.framing.grid)
        except language.ExpressionError as error:
            return f"is malformed at {error}"
        return solid if solid.any() else "is empty once it is rendered"
