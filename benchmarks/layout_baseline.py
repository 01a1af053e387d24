"""A baseline without a model: predict one fixed box for each class that the caption names.

python -m benchmarks.layout_baseline CAPTIONS.json
"""

import argparse
import json
from collections.abc import Sequence

import numpy as np

import jtrain
from jtrain.recipes.layout import metrics
from jtrain.recipes.layout.data.dataset import Layout, Scene
from jtrain.recipes.layout.data.grid import FIRST_CLASS
from jtrain.recipes.layout.data.tokenization import split_words
from jtrain.recipes.layout.recipe import LayoutRecipe

BOX = np.array([0.5, 0.6, 0.3, 0.3], np.float32)


def named_classes(caption: str, categories: Sequence[str]) -> Layout:
    words = f" {' '.join(split_words(caption))} "
    classes = [
        index
        for index, name in enumerate(categories, FIRST_CLASS)
        if any(f" {name}{ending} " in words for ending in ("", "s", "es"))
    ]
    return Layout(np.array(classes, int), np.tile(BOX, (len(classes), 1)))


def score(scenes: Sequence[Scene], categories: Sequence[str], captions: slice) -> dict[str, float]:
    pairs = [(caption, scene.layout) for scene in scenes for caption in scene.captions[captions]]
    return metrics.mean_scores([metrics.Comparison(named_classes(text, categories), true) for text, true in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the images that layout_coco_small holds out, by every caption.")
    parser.add_argument("captions")
    recipe = LayoutRecipe(jtrain.get_config("layout_coco_small", {"data.train": parser.parse_args().captions}))
    if (valid := recipe.splits.valid) is None:
        parser.error("The file has too few images to hold any out.")
    print(json.dumps(score(valid.dataset.select(valid.rows), recipe.categories, slice(None))))


if __name__ == "__main__":
    main()
