"""The demo data: generated sentences about counts, sizes and spatial relations, each with a matching layout."""

import zlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jtrain.data.dataset import DEMO
from jtrain.recipes.layout.data.dataset import Layout, Relation, Scene, SceneDataset
from jtrain.recipes.layout.data.grid import FIRST_CLASS

# The demo uses ten of these. It keeps all 80, in COCO's order, because imported Text2Scene weights expect that.
COCO_CATEGORIES = (  # noqa: SIM905
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,parking meter,"
    "bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,tie,suitcase,frisbee,"
    "skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,wine glass,"
    "cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,couch,"
    "potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,keyboard,cell phone,microwave,oven,toaster,sink,"
    "refrigerator,book,clock,vase,scissors,teddy bear,hair drier,toothbrush"
).split(",")

SAMPLE = "two small birds above a man"

_VALIDATION_SCENES = 1000
_IMAGE_SIZE = [1000.0, 1000.0]
# For each category: its aspect ratio, its singular nouns and its plural nouns.
_NOUNS = {
    "person": (0.5, "person man woman", "people men women"),
    "horse": (1, "horse", "horses"),
    "dog": (1, "dog puppy", "dogs puppies"),
    "cat": (1, "cat kitten", "cats kittens"),
    "bird": (1, "bird", "birds"),
    "car": (2, "car", "cars"),
    "boat": (2, "boat", "boats"),
    "bench": (2, "bench", "benches"),
    "kite": (1, "kite", "kites"),
    "bottle": (0.5, "bottle", "bottles"),
}
_COUNTS = (["a", "one"], ["two"], ["three"])
_SIZES = ((0.13, ["small", "little"]), (0.22, [""]), (0.33, ["large", "big"]))
# For each axis: the phrases for the group that comes first along it, and those for the group that comes second.
_RELATIONS = (
    (["to the left of", "left of"], ["to the right of", "right of"]),
    (["above", "over", "riding"], ["below", "under", "beneath"]),
)
_OPENINGS = ["", "", "a picture of", "we see"]


class _Group(NamedTuple):
    """Objects of one category and size. The class and field names are hashed to choose the split, so keep them."""

    kind: str
    number: int
    size: int


def generate(split: str, training_scenes: int) -> SceneDataset:
    """Generate one split. An arrangement that is held out never appears in training, however it is worded."""
    is_held_out = split != "train"
    rng, kinds = np.random.default_rng(("train", "valid", "test").index(split)), list(_NOUNS)
    scenes: list[Scene] = []
    while len(scenes) < (_VALIDATION_SCENES if is_held_out else training_scenes):
        pair = rng.permutation(len(kinds))[: 1 if rng.random() < 0.05 else 2]
        groups = [_Group(kinds[kind], int(rng.integers(1, 4)), int(rng.integers(3))) for kind in pair]
        axis = int(rng.integers(2)) * (len(groups) - 1)
        if (zlib.crc32(repr((groups, axis)).encode()) % 10 == 0) == is_held_out:
            scenes.append(_scene(len(scenes), groups, axis, rng))
    return SceneDataset(DEMO, scenes, COCO_CATEGORIES)


def _scene(number: int, groups: list[_Group], axis: int, rng: np.random.Generator) -> Scene:
    classes = [FIRST_CLASS + COCO_CATEGORIES.index(group.kind) for group in groups]
    phrases = [_phrase(group, rng) for group in groups]
    if len(groups) == 1:
        boxes, relation = _place_group(groups[0], rng.uniform(0.3, 0.7), 1, rng), None
    else:
        lines = rng.uniform(0.18, 0.38), rng.uniform(0.62, 0.82)
        boxes = np.concatenate(
            [_place_group(group, line, axis, rng) for group, line in zip(groups, lines, strict=True)]
        )
        relation, subject = Relation(classes[0], classes[1], axis), int(rng.integers(2))
        phrases = [phrases[subject], _pick(_RELATIONS[axis][subject], rng), phrases[1 - subject]]
    layout = Layout(np.repeat(classes, [group.number for group in groups]), boxes.astype(np.float32))
    sentence = " ".join(f"{_pick(_OPENINGS, rng)} {' '.join(phrases)}".split())
    return Scene(number, _IMAGE_SIZE, [sentence], layout.front_to_back(), relation)


def _phrase(group: _Group, rng: np.random.Generator) -> str:
    _, singular, plural = _NOUNS[group.kind]
    nouns = singular if group.number == 1 else plural
    choices = _COUNTS[group.number - 1], _SIZES[group.size][1], nouns.split()
    return " ".join(_pick(words, rng) for words in choices)


def _place_group(group: _Group, line: float, axis: int, rng: np.random.Generator) -> Float[np.ndarray, "n 4"]:
    """Return a group's boxes, placed near `line` on `axis` and spread out along the other axis."""
    along = (np.arange(group.number) + 0.5 + rng.uniform(-0.15, 0.15, group.number)) / group.number
    centres = np.stack([line + rng.uniform(-0.03, 0.03, group.number), along], 1)[:, :: 1 - 2 * axis]
    scales = _SIZES[group.size][0] * rng.uniform(0.9, 1.1, (group.number, 1))
    sizes = scales * _NOUNS[group.kind][0] ** np.array([0.5, -0.5])
    return np.concatenate([centres.clip(sizes / 2, 1 - sizes / 2), sizes], 1)


def _pick(words: list[str], rng: np.random.Generator) -> str:
    return words[rng.integers(len(words))]
