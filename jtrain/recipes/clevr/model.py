"""The networks that a config asks for, side by side, and the vocabularies that size them."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from jtrain.core.recipe import Batch, Variables
from jtrain.data.vocabulary import Vocabulary
from jtrain.recipes.clevr.baselines import Baseline, BaselineSpec
from jtrain.recipes.clevr.defaults import BASELINES, has_engine, has_generator
from jtrain.recipes.clevr.engine import Engine, EngineSpec
from jtrain.recipes.clevr.generator import Generator, Programmer
from jtrain.recipes.clevr.layers import ClassifierSpec, Rows, TextSpec
from jtrain.recipes.clevr.programs import RESERVED_TOKENS


class Vocabularies(NamedTuple):
    words: Vocabulary
    functions: Vocabulary
    answers: Vocabulary


class Reasoner(nn.Module):
    generator: Generator | None
    engine: Engine | None
    baseline: Baseline | None

    def __call__(self, images: Array | None) -> None:
        """Only makes the variables. The networks are run one at a time."""
        ids = jnp.ones((1, 1), jnp.int32)
        if self.generator:
            self.generator(ids, ids, False)
        if self.engine or self.baseline:
            self.logits(images, ids, jnp.ones(1, bool), False)

    def logits(
        self, images: Array | None, ids: Int[Array, "b t"], real: Rows, training: bool
    ) -> Float[Array, "b answers"]:
        """`ids` are programs, or a baseline's questions."""
        if self.baseline:
            return self.baseline(images, ids, real, training)
        assert self.engine and images is not None
        return self.engine(images, ids, real, training)[0]

    @nn.nowrap
    def programmer(self, variables: Variables, key: PRNGKeyArray | None = None) -> Programmer:
        assert self.generator
        return Programmer(self.generator, {"params": variables["params"]["generator"]}, key)

    @nn.nowrap
    def answer(
        self, variables: Variables, batch: Batch, ids: Int[Array, "b t"], key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "b answers"], Any]:
        """Return the logits and any changed statistics. With a `key` it is in training mode."""
        rngs = {} if key is None else {"dropout": key}
        arguments = batch.get("image"), ids, batch["mask"], bool(rngs)
        return self.apply(variables, *arguments, method="logits", rngs=rngs, mutable=["batch_stats"])


def build_reasoner(config: ConfigDict, vocabularies: Vocabularies, from_pixels: bool) -> Reasoner:
    model, dtype, (words, functions, answers) = config.model, jnp.dtype(config.precision), map(len, vocabularies)
    text = TextSpec(*(model.text[key] for key in TextSpec._fields))
    classifier = ClassifierSpec(**model.classifier)._replace(hidden=tuple(model.classifier.hidden))
    shared = classifier, tuple(model.pixels.channels) if from_pixels else None, dtype
    generator = engine = baseline = None
    if has_generator(config):
        generator = Generator(words, functions, text, dtype)
    if has_engine(config):
        engine = Engine(
            (*RESERVED_TOKENS, *vocabularies.functions.tokens), answers, EngineSpec(**model.engine), *shared
        )
    if model.kind in BASELINES:
        baseline = Baseline(model.kind, words, answers, text, BaselineSpec(**model.baseline), *shared)
    return Reasoner(generator, engine, baseline)
