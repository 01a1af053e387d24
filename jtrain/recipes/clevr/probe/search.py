"""A trained model, a question and a wanted answer, as a problem for the samplers."""

import argparse
import functools
import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tqdm
from jax import Array
from jaxtyping import Bool, Float

import jtrain
from jtrain.core.weights import as_variables
from jtrain.errors import InputError, nearest
from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.defaults import draws_masks, has_engine, reads_letters, sees_images
from jtrain.recipes.clevr.probe import samplers, world
from jtrain.recipes.clevr.probe.latents import Latents
from jtrain.recipes.clevr.recipe import ClevrRecipe
from jtrain.recipes.clevr.scenes import Scenes
from jtrain.recipes.clevr.tokens import padded
from jtrain.runs.folder import RunFolder

logger = logging.getLogger(__name__)

_STEPS_AT_A_TIME = 50
"""Between two looks at the host, where progress is shown and Ctrl-C is heard."""


class Goal(NamedTuple):
    """One answer's id, which should have the probability `confidence`, or two for the model to be torn between."""

    answers: tuple[int, ...]
    confidence: float
    sigma: float

    def log_likelihood(self, chances: Float[Array, "b answers"]) -> Float[Array, " b"]:
        own = chances[:, self.answers]
        misses = [own[:, 0] - self.confidence]
        if len(self.answers) == 2:
            misses = [own[:, 0] - own[:, 1], own.min(1) - chances.at[:, self.answers].set(0).max(1) - 0.5]
        return -(jnp.stack(misses) ** 2).sum(0) / (2 * self.sigma**2)


class Search:
    def __init__(self, options: argparse.Namespace, overrides: dict[str, str]) -> None:
        self.options = options
        self.properties = world.choose_properties(options.properties, options.without, options.add_shape)
        self.camera = world.Camera(self.properties, options.renderer)
        run = jtrain.load(options.run, checkpoint=options.checkpoint, overrides=overrides)
        config = run.config
        if config.recipe != "clevr" or not sees_images(config) or draws_masks(config) or reads_letters(config):
            raise InputError(f"{options.run} is not a CLEVR model that answers questions from an image alone.")
        config.predict.generator = options.generator or config.predict.generator
        self._recipe = ClevrRecipe(config, RunFolder(options.run).read_record().assets)
        self._variables = jax.device_put(as_variables(run.weights()))
        self.answers = (*programs.RESERVED_TOKENS, *self._recipe.vocabularies.answers.tokens)
        self.goal = Goal(self._wanted_answers(), options.confidence, options.sigma)
        self.program, self._ids = self._read_question(run)

    def _wanted_answers(self) -> tuple[int, ...]:
        wanted, known = [x.strip().lower() for x in self.options.answer], [x.lower() for x in self.answers]
        for answer in set(wanted) - set(known):
            raise InputError(f"The model has no answer {answer!r}. The nearest is {nearest(answer, known)!r}.")
        if len(wanted) > 2 or len(set(wanted)) < len(wanted):
            raise InputError("--answer takes one answer, or two different ones.")
        return tuple(map(known.index, wanted))

    def _read_question(self, run: jtrain.Run) -> tuple[list[str] | None, np.ndarray]:
        """Return the program that gives true answers, if there is one, and the ids that the model is given."""
        predictor, options = self._recipe.predictor(lambda _: []), self.options
        if options.program:
            program = options.program
        elif options.generator or self._recipe.model.engine:
            blank = np.zeros((*self._recipe.picture_size, 3), np.uint8)
            writer = predictor.generator() if options.generator else run
            program = writer.predict({"question": options.question, "image": blank})[0]["program"]
        else:
            logger.info("A baseline has no program, so true answers are left out. Give --program or --generator.")
            program = None
        tokens = None if program is None else programs.read_program(program)
        if not has_engine(run.config):
            ids = predictor.read_text(options.question, None)[1]["question"]
        elif options.program:
            ids = predictor.program_ids(tokens or [])
        else:
            ids = padded(tokens or [], self._recipe.vocabularies.functions)
        return tokens, np.trim_zeros(ids, "b")

    @functools.cached_property
    def problem(self) -> samplers.Problem:
        latents = Latents(self.properties, self.options.objects)
        return samplers.Problem(latents.draw, latents.propose, latents.is_valid, self._judge)

    def _judge(
        self, several: Scenes, is_valid: Bool[Array, " b"]
    ) -> tuple[Float[Array, " b"], Float[Array, "b answers"]]:
        pixels = self.camera.shoot(several, is_valid, self._recipe.picture_size)
        batch = {"image": self._recipe.see(pixels), "mask": jnp.ones_like(is_valid)}
        logits, _ = self._recipe.model.answer(self._variables, batch, jnp.tile(self._ids, (len(pixels), 1)))
        chances = jax.nn.softmax(logits)
        return self.goal.log_likelihood(chances), chances

    def sample(self) -> samplers.Sample:
        options = self.options
        first_key, key = jax.random.split(jax.random.key(options.seed))
        current = jax.jit(lambda key: samplers.begin(self.problem, key, options.chains))(first_key)
        if not current.accepted.all():
            raise InputError(f"There is no room for {options.objects} objects of these sizes. Ask for fewer --objects.")
        run, parts = jax.jit(functools.partial(samplers.run, self.problem, options.method)), []
        rounds = -(-options.steps // _STEPS_AT_A_TIME)
        for keys in tqdm.tqdm(jax.random.split(key, (rounds, -(-options.steps // rounds))), disable=None):
            parts.append(jax.device_get(run(current, keys)))
            current = jax.tree.map(lambda x: x[-1], parts[-1])
            if self.camera.failure:
                raise self.camera.failure
        return jax.tree.map(lambda *each: np.concatenate(each)[: options.steps], *parts)
