"""Built-in data: rendered scenes of three to six objects, and questions about them."""

import functools
import logging
import random
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import UInt8

from jtrain.data import cache
from jtrain.recipes.clevr import questions, renderer, scenes, templates
from jtrain.recipes.clevr.tokens import split_question

logger = logging.getLogger(__name__)

VALIDATION_SCENES = 400
_QUESTIONS_A_SCENE = {"train": 16, "valid": 5}
_RENDERED_AT_A_TIME = 50


@functools.cache
def demo_scenes(split: str, count: int) -> scenes.Scenes:
    return scenes.sample_scenes(count, np.random.default_rng(int(split == "train")))


def demo_questions(split: str, count: int) -> questions.Questions:
    def write() -> list[questions.Record]:
        logger.info("Writing questions about %s built-in scenes; the result is cached.", f"{count:,}")
        described = (scenes.describe(demo_scenes(split, count).select(row)) for row in range(count))
        return [
            questions.Record(split_question(asked.text), asked.tree.prefix(), [asked.answer], image, "", asked.family)
            for image, about in enumerate(
                templates.ask_about(described, _QUESTIONS_A_SCENE[split], random.Random(split))
            )
            for asked in about
        ]

    return questions.cached(f"demo {split} {count}", f"the demo's {split} set", write)


def demo_images(split: str, count: int, size: Sequence[int]) -> UInt8[np.ndarray, "count h w 3"]:
    if saved := cache.read_scan(key := f"clevr images 1: {split} {count} {list(size)}"):
        return saved["images"]
    logger.info("Rendering %s built-in scenes; the result is cached.", f"{count:,}")
    chunks = np.resize(np.arange(count), (-(-count // _RENDERED_AT_A_TIME), _RENDERED_AT_A_TIME))
    images = np.concatenate([_render(demo_scenes(split, count).select(rows), *size) for rows in chunks])[:count]
    cache.write_scan(key, {"images": images})
    return images


@functools.partial(jax.jit, static_argnums=(1, 2))
def _render(several: scenes.Scenes, height: int, width: int) -> UInt8[jax.Array, "n h w 3"]:
    return jax.lax.map(lambda scene: renderer.render(scene, height, width), several)
