"""Score the built-in validation programs with no model: each by the nearest of 10,000 training shapes."""

import json

import jax
import numpy as np
from jax import lax

import jtrain
from jtrain.recipes.csg import renderer
from jtrain.recipes.csg.data import demo, sampler
from jtrain.recipes.csg.language import SIDE

NEIGHBOURS = 10_000


def main() -> None:
    def render(programs: np.ndarray) -> jax.Array:
        return lax.map(lambda tokens: renderer.render(renderer.to_instructions(tokens[None]), SIDE)[0], programs)

    training = render(sampler.sample_programs("train", jtrain.get_config("csg").data.demo_examples)[:NEIGHBOURS])
    valid = render(sampler.sample_programs("valid", demo.VALIDATION_PROGRAMS))
    scores = lax.map(lambda neighbour: renderer.iou(valid, neighbour), training)
    print(json.dumps({"iou": float(scores.max(0).mean()), "count": len(valid)}))


if __name__ == "__main__":
    main()
