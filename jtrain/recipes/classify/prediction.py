"""Probabilities, decisions and activation maps for a user's images."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath
from scipy import special

from jtrain.core.recipe import Infer
from jtrain.data import image_inputs, images
from jtrain.data.source import Example
from jtrain.recipes.classify.data import Framing
from jtrain.recipes.classify.figures import draw_map
from jtrain.recipes.classify.labelled import Tasks
from jtrain.runs.folder import write_whole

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
    inputs: Iterable[Any], infer: Infer, framing: Framing, tasks: Tasks, maps: str | None
) -> Iterator[dict[str, Any]]:
    def prepare(item: Any) -> np.ndarray | str:
        try:
            return framing(image_inputs.open_image(item))
        except images.ImageError as error:
            return str(error)

    prepared = ((number, name, prepare(item)) for number, (name, item) in enumerate(image_inputs.expand(inputs), 1))
    while chunk := list(itertools.islice(prepared, _IMAGES_AT_A_TIME)):
        outputs = iter(infer([{"image": pixels} for *_, pixels in chunk if not isinstance(pixels, str)]))
        for number, name, pixels in chunk:
            if isinstance(pixels, str):
                yield {"input": name, "error": pixels}
                continue
            output = next(outputs)
            row = {"input": name} | describe(output, tasks)
            if maps:
                # Inputs in different folders often share a name, as all of CheXpert's do.
                stem = os.path.join(maps, f"{number}-{_plain(os.path.splitext(os.path.basename(str(name)))[0])}")
                row["maps"] = _write_maps(stem, pixels, output, tasks)
            yield row


def _write_maps(stem: str, pixels: np.ndarray, output: Example, tasks: Tasks) -> dict[str, str]:
    files = {}
    for task in [output["logits"].argmax()] if tasks.exclusive else range(len(tasks.names)):
        name = tasks.names[task]
        files[name] = os.path.expanduser(f"{stem}-{task + 1}-{_plain(name)}.png")
        write_whole(epath.Path(files[name]), images.encode_png(draw_map(pixels, output["maps"][..., task])))
    return files


def _plain(name: str) -> str:
    return re.sub(r"\W+", "_", name)[:40]
