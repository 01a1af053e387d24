"""Baselines without a network: a box for each class that a caption names, or that its words predict.

python -m benchmarks.layout_baseline FOLDER [RUN...]

Any runs are scored beside them, with the same tuning as the regression.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Callable, Sequence

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge

import jtrain
from jtrain.recipes.layout import metrics
from jtrain.recipes.layout.data.dataset import Layout, Scene
from jtrain.recipes.layout.data.grid import FIRST_CLASS
from jtrain.recipes.layout.data.tokenization import split_words
from jtrain.recipes.layout.recipe import LayoutRecipe

BOX = np.array([0.5, 0.6, 0.3, 0.3], np.float32)

_MAX_OBJECTS = 10
_THRESHOLDS = (0.05, 0.075, 0.1, 0.125, 0.15, 0.175, 0.2, 0.3, 0.5)


def named_classes(caption: str, categories: Sequence[str]) -> Layout:
    words = f" {' '.join(split_words(caption))} "
    classes = [
        index
        for index, name in enumerate(categories, FIRST_CLASS)
        if any(f" {name}{ending} " in words for ending in ("", "s", "es"))
    ]
    return Layout(np.array(classes, int), np.tile(BOX, (len(classes), 1)))


class WordRegression:
    """Ridge regression from a caption's words to whether its scene has a first, second or later object of each class.

    Each such object is given its mean box in the training scenes.
    """

    def __init__(self, scenes: Sequence[Scene]) -> None:
        objects = [_number_objects(scene.layout) for scene in scenes]
        slots = sorted(set[tuple[int, int]]().union(*objects))
        self._layout = Layout(
            np.array([index for index, _ in slots]),
            np.array([np.mean([own[slot] for own in objects if slot in own], 0) for slot in slots]),
        )
        is_present = np.array([[slot in own for slot in slots] for own in objects], np.float32)
        self._words = CountVectorizer(analyzer=split_words, binary=True, min_df=3, dtype=np.float32)
        words = self._words.fit_transform([caption for scene in scenes for caption in scene.captions]).toarray()
        self._ridge = Ridge(alpha=10).fit(words, is_present.repeat([len(scene.captions) for scene in scenes], 0))

    def __call__(self, caption: str, threshold: float) -> Layout:
        chances = self._ridge.predict(self._words.transform([caption]))[0]
        likeliest = np.argsort(-chances)[:_MAX_OBJECTS]
        return self._layout.select(likeliest[chances[likeliest] > threshold])


def _number_objects(layout: Layout) -> dict[tuple[int, int], np.ndarray]:
    """Return each box by its class and its number within the class."""
    ordered = layout.front_to_back()
    return dict(zip(zip(ordered.classes.tolist(), ordered.numbers().tolist(), strict=True), ordered.boxes, strict=True))


class Network:
    """A run's layouts. Each is decoded once to its full length, since a threshold only cuts it short."""

    def __init__(self, run: str, scenes: Sequence[Scene], categories: Sequence[str]) -> None:
        captions = [caption for scene in scenes for caption in scene.captions]
        rows = jtrain.load(run, overrides={"decode.threshold": 0.0, "predict.write": False}).predict(captions)
        self._objects = {caption: row["objects"] for caption, row in zip(captions, rows, strict=True)}
        self._ids = {name: index for index, name in enumerate(categories, FIRST_CLASS)}

    def __call__(self, caption: str, threshold: float) -> Layout:
        objects = list(itertools.takewhile(lambda x: x["confidence"] > threshold, self._objects[caption]))
        boxes = np.array([x["box"] for x in objects], np.float32).reshape(-1, 4)
        return Layout(np.array([self._ids[x["class"]] for x in objects], int), boxes)


def score(scenes: Sequence[Scene], categories: Sequence[str], captions: slice) -> dict[str, float]:
    """Score the classes that the captions name."""
    return score_predictions(scenes, functools.partial(named_classes, categories=categories), captions)


def score_predictions(
    scenes: Sequence[Scene], predict: Callable[[str], Layout], captions: slice = slice(None)
) -> dict[str, float]:
    pairs = [(caption, scene.layout) for scene in scenes for caption in scene.captions[captions]]
    return metrics.mean_scores([metrics.Comparison(predict(text), true) for text, true in pairs])


def main() -> None:
    description = "Score the test images, by every caption."
    parser = argparse.ArgumentParser("python -m benchmarks.layout_baseline", description=description)
    parser.add_argument("folder", help="what benchmarks.coco_splits wrote. Its validation images choose the threshold")
    parser.add_argument("runs", metavar="RUN", nargs="*")
    given = parser.parse_args()
    folder = given.folder
    names = ("train", "valid", "test")
    recipe = LayoutRecipe(jtrain.get_config("layout_coco_small", {f"data.{x}": f"{folder}/{x}.json" for x in names}))
    splits = recipe.splits.train, recipe.splits.usable("valid"), recipe.splits.usable("test")
    training, valid, scored = (split.dataset.select(split.rows) for split in splits)
    print(json.dumps({"model": "named classes"} | score(scored, recipe.categories, slice(None))))
    models: dict[str, Callable[..., Layout]] = {"word regression": WordRegression(training)}
    models |= {run: Network(run, valid + scored, recipe.categories) for run in given.runs}
    for name, model in models.items():
        candidates = [functools.partial(model, threshold=threshold) for threshold in _THRESHOLDS]
        best = max(candidates, key=lambda predict: score_predictions(valid, predict)["unigram_f3"])
        print(json.dumps({"model": name} | best.keywords | score_predictions(scored, best)))


if __name__ == "__main__":
    main()
