"""Scores and per-example results, from the outputs of `CsgRecipe.infer`."""

import numpy as np

from jtrain.contract.recipe import Outputs, Row
from jtrain.data.source import Example
from jtrain.recipes.csg import language
from jtrain.recipes.csg.data.dataset import ShapeDataset
from jtrain.recipes.csg.data.source import CsgSource


def score(source: CsgSource, outputs: Outputs) -> dict[str, float]:
    """Average over the examples. Shapes have no labels, so their `loss` is that of the programs found for them."""

    def mean(name: str) -> float:
        return float(np.mean([output[name] for output in outputs.values()], dtype=float))

    loss = {"loss": -mean("log_probability")} if isinstance(source.dataset, ShapeDataset) else {}
    return loss | {"iou": mean("iou"), "iou_plus_one": mean("iou_plus_one"), "valid_programs": mean("valid")}


def describe(output: Example) -> Row:
    """Return the fields that `eval` and `predict` both write for a shape."""
    scalars = {name: output[name].item() for name in ("iou", "valid", "truncated")}
    return {"program": language.to_text(output["program"])} | scalars
