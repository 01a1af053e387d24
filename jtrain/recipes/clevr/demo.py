"""Built-in data: rendered scenes of three to six objects, and questions or expressions about them."""

import functools
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, UInt8

from jtrain.data import cache
from jtrain.recipes.clevr import masks, questions, renderer, scenes, symbolic, templates, variations
from jtrain.recipes.clevr.letters import ALPHABET, Letters
from jtrain.recipes.clevr.tokens import split_question

logger = logging.getLogger(__name__)

VALIDATION_SCENES = 400
_QUESTIONS_A_SCENE = {"train": 16, "valid": 5}
_ASKERS = {"questions": templates.Asker, "expressions": variations.Referrer, "text": variations.LetterAsker}
_RENDERED_AT_A_TIME = 50
_JUDGED_AT = 64, 80
"""The size of the picture in which an object counts as hidden or not."""


@functools.cache
def demo_scenes(split: str, count: int) -> scenes.Scenes:
    return scenes.sample_scenes(count, np.random.default_rng(int(split == "train")))


def demo_questions(split: str, count: int, task: str = "questions") -> questions.Questions:
    def write() -> list[questions.Record]:
        logger.info("Writing about %s built-in scenes; the result is cached.", f"{count:,}")
        described, records = [*describe(split, count, task)], []
        asked = templates.ask_about(described, _QUESTIONS_A_SCENE[split], random.Random(split), _ASKERS[task])
        for image, about in enumerate(asked):
            for text, tree, answer, family in about:
                record = questions.Record(split_question(text), tree.prefix(), [answer], image, "", family)
                if task == "expressions":
                    meant = symbolic.execute(tree, described[image])
                    record = record._replace(answers=None, target=questions.as_bits(meant))
                records.append(record)
        return records

    return questions.cached(f"demo {task} {split} {count}", f"the demo's {split} set", write)


def describe(split: str, count: int, task: str) -> Iterator[symbolic.Description]:
    """An object's `pixel_coords` are shares of the picture's width and height, and then its depth."""
    several, rng = demo_scenes(split, count), random.Random(f"letters {split}")
    coordinates = np.concatenate([renderer.project(several), several.position[..., 1:]], -1).tolist()
    states = _visibilities(split, count) if task == "expressions" else [None] * count
    for row, state in enumerate(states):
        scene = scenes.describe(several.select(row))
        for thing, place, letter in zip(scene["objects"], coordinates[row], rng.sample(ALPHABET, 10), strict=False):
            thing |= {"pixel_coords": place, "text": letter}
        yield {**scene, "visibility": state}


def demo_letters(split: str, count: int) -> Letters:
    described = describe(split, count, "text")
    return Letters.of([[thing | {"body": thing["text"]} for thing in scene["objects"]] for scene in described], "demo")


def demo_images(split: str, count: int, size: Sequence[int]) -> UInt8[np.ndarray, "count h w 3"]:
    return _drawn("images", split, count, size, renderer.render)


def demo_labels(split: str, count: int, size: Sequence[int]) -> Int[np.ndarray, "count h w"]:
    return _drawn("labels", split, count, size, lambda *given: renderer.trace(*given).objects.astype(np.int8))


def _visibilities(split: str, count: int) -> list[list[str] | None]:
    several, labels = demo_scenes(split, count), demo_labels(split, count, _JUDGED_AT)
    boxes, totals = _drawn("boxes", split, count, _JUDGED_AT, renderer.boxes), several.present.sum(1)
    return [
        masks.visibility(
            [labels[row] == index for index in range(total)],
            boxes[row, :total].tolist(),
            several.position[row, :total, 1].tolist(),
        )
        for row, total in enumerate(totals)
    ]


def _drawn(name: str, split: str, count: int, size: Sequence[int], draw: Callable[..., Any]) -> np.ndarray:
    if saved := cache.read_scan(key := f"clevr {name} 1: {split} {count} {list(size)}"):
        return saved[name]
    logger.info("Drawing the %s of %s built-in scenes; the result is cached.", name, f"{count:,}")
    draw_all = jax.jit(functools.partial(jax.lax.map, lambda scene: draw(scene, *size)))
    chunks = np.resize(np.arange(count), (-(-count // _RENDERED_AT_A_TIME), _RENDERED_AT_A_TIME))
    drawn = np.concatenate([draw_all(demo_scenes(split, count).select(rows)) for rows in chunks])[:count]
    cache.write_scan(key, {name: drawn})
    return drawn
