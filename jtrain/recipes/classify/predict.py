"""Probabilities, decisions and class activation maps for a user's images."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from jtrain.contract.recipe import Infer, Row
from jtrain.data.formats.images import ImageRules, encode_png
from jtrain.data.source import Example
from jtrain.evaluation import image_inputs
from jtrain.evaluation.prediction import Request, predict_in_order
from jtrain.recipes.classify.config import ClassifyConfig
from jtrain.recipes.classify.data.dataset import Tasks
from jtrain.recipes.classify.data.preprocess import CROP_ADVICE, is_mostly_cropped, preprocess
from jtrain.recipes.classify.figures import draw_map
from jtrain.storage.outputs import OutputFolder, file_stem


def describe(output: Example, tasks: Tasks) -> Row:
    """Turn one image's logits into a probability and a decision for each task, and for classes the likeliest."""
    logits = output["logits"]
    return ({"class": tasks.names[logits.argmax()]} if tasks.exclusive else {}) | {
        "probabilities": dict(zip(tasks.names, special.expit(logits.astype(float)).tolist(), strict=True)),
        "decisions": dict(zip(tasks.names, (logits >= output["thresholds"]).tolist(), strict=True)),
    }


def predict_images(
    inputs: Iterable[Any],
    infer: Infer,
    config: ClassifyConfig,
    tasks: Tasks,
    rules: ImageRules,
    maps: OutputFolder | None,
) -> Iterator[Row]:
    """Yield a row for each image. If `maps` is given, class activation maps are written there."""

    def prepare(row: Row, item: Any) -> Request:
        row |= image_inputs.page_field(item)
        image = image_inputs.open_image(item, rules)
        name, pixels = str(row["input"]), preprocess(image, config)
        if is_mostly_cropped(np.array(image.size)):
            row["warning"] = f"is long and narrow. {CROP_ADVICE}"

        def finish(output: Example) -> Row:
            fields = describe(output, tasks)
            if "embedding" in output:
                fields["embedding"] = output["embedding"].tolist()
            if maps:
                fields["maps"] = {}
                mapped = [fields["class"]] if tasks.exclusive else tasks.names
                for task in mapped:
                    # The stem ends in a checksum, since inputs in different folders often share a name, as in CheXpert.
                    stem = file_stem(f"{Path(name).stem[:20]} {task}", ascii((name, task)).encode() + pixels.tobytes())
                    picture = draw_map(pixels, output["maps"][..., tasks.names.index(task)])
                    fields["maps"][task] = maps.write(f"{stem}.png", encode_png(picture))
            return fields

        return Request({"image": pixels}, finish)

    return predict_in_order(image_inputs.expand(inputs), prepare, infer, chunk_size=128, in_threads=True)
