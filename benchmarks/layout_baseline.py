"""Scores with no model: one fixed box for each class that the caption names.

python -m benchmarks.layout_baseline CAPTIONS.json
"""

import argparse
import json
from collections.abc import Sequence

import numpy as np

import jtrain
from jtrain.recipes.layout import metrics
from jtrain.recipes.layout.grid import FIRST_CLASS
from jtrain.recipes.layout.scenes import Layout, Scene
from jtrain.recipes.layout.sentences import split_words
from jtrain.recipes.layout.sets import SceneSets

BOX = (0.5, 0.6, 0.3, 0.3)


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
    return metrics.mean_scores([metrics.compare(named_classes(caption, categories), true) for caption, true in pairs])


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the images that layout_coco_small holds out, by every caption.")
    parser.add_argument("captions")
    sets = SceneSets(jtrain.get_config("layout_coco_small", {"data.train": parser.parse_args().captions}).data)
    categories = sets.categories()
    print(json.dumps(score(sets.validation(categories), categories, slice(None))))


if __name__ == "__main__":
    main()
