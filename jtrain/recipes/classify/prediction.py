"""Probabilities, decisions and activation maps for a user's images."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from scipy import special

from jtrain.core.inference import infer_in_order
from jtrain.core.recipe import Infer
from jtrain.data import image_inputs, images
from jtrain.data.source import Example
from jtrain.recipes.classify.data import Framing
from jtrain.recipes.classify.figures import draw_map
from jtrain.recipes.classify.labelled import Tasks
from jtrain.runs.outputs import Outputs, file_stem

_IMAGES_AT_A_TIME = 128


def describe(output: Example, tasks: Tasks) -> dict[str, Any]:
    probabilities = special.expit(output["logits"].astype(float)).tolist()
    decisions = (output["logits"] >= output["thresholds"]).tolist()
    likeliest = {"class": tasks.names[output["logits"].argmax()]} if tasks.exclusive else {}
    return likeliest | {
        "probabilities": dict(zip(tasks.names, probabilities, strict=True)),
        "decisions": dict(zip(tasks.names, decisions, strict=True)),
    }


def predict_images(
    inputs: Iterable[Any], infer: Infer, framing: Framing, tasks: Tasks, maps: Outputs | None
) -> Iterator[dict[str, Any]]:
    def prepare(name: str | int, item: Any) -> tuple[tuple[str | int, Example], Example | str]:
        try:
            example = {"image": framing(image_inputs.open_image(item))}
        except images.ImageError as error:
            return (name, {}), str(error)
        return (name, example), example

    prepared = itertools.starmap(prepare, image_inputs.expand(inputs))
    for (name, example), output in infer_in_order(prepared, infer, _IMAGES_AT_A_TIME):
        if isinstance(output, str):
            yield {"input": name, "error": output}
            continue
        drawn = {"maps": _write_maps(maps, str(name), example["image"], output, tasks)} if maps else {}
        yield {"input": name} | describe(output, tasks) | drawn


def _write_maps(
    folder: Outputs, name: str, pixels: UInt8[np.ndarray, "h w 3"], output: Example, tasks: Tasks
) -> dict[str, str | None]:
    files = {}
    for task in [output["logits"].argmax()] if tasks.exclusive else range(len(tasks.names)):
        # Inputs in different folders often share a name, as all of CheXpert's do.
        identity = ascii((name, tasks.names[task])).encode() + pixels.tobytes()
        stem = file_stem(f"{Path(name).stem[:20]} {tasks.names[task]}", identity)
        picture = draw_map(pixels, output["maps"][..., task])
        files[tasks.names[task]] = folder.write(f"{stem}.png", images.encode_png(picture))
    return files
