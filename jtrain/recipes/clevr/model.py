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
from jtrain.recipes.clevr.defaults import BASELINES, draws_masks, has_engine, has_generator, reads_letters
from jtrain.recipes.clevr.engine import Engine, EngineSpec
from jtrain.recipes.clevr.generator import Generator, Programmer
from jtrain.recipes.clevr.layers import ClassifierSpec, EyeSpec, MaskSpec, TextSpec
from jtrain.recipes.clevr.programs import RESERVED_TOKENS
from jtrain.recipes.clevr.reading import LetterReader, LetterSpec


class Vocabularies(NamedTuple):
    words: Vocabulary
    functions: Vocabulary
    answers: Vocabulary


class Reasoner(nn.Module):
    generator: Generator | None
    engine: Engine | None
    baseline: Baseline | None
    reader: LetterReader | None

    def __call__(self, batch: Batch) -> None:
        """Only makes the variables. The networks are run one at a time."""
        ids = jnp.ones((1, 1), jnp.int32)
        if self.generator:
            self.generator(ids, ids, False)
        if self.engine or self.baseline:
            self.logits(batch, ids, False)
        if self.reader:
            self.rewrite(batch)

    def logits(self, batch: Batch, ids: Int[Array, "b t"], training: bool) -> Float[Array, "b *pixels classes"]:
        """`ids` are programs, or a baseline's questions."""
        if self.baseline:
            return self.baseline(batch.get("image"), ids, batch["mask"], training)
        assert self.engine
        reading = self.reader(batch["letters"], batch["places"]) if self.reader else None
        return self.engine(batch["image"], ids, batch["mask"], training, reading)[0]

    def rewrite(self, batch: Batch) -> tuple[Float[Array, "b n letters"], Float[Array, "b n 2"]]:
        assert self.reader
        return self.reader.write(self.reader(batch["letters"], batch["places"]))

    @nn.nowrap
    def programmer(self, variables: Variables, key: PRNGKeyArray | None = None) -> Programmer:
        assert self.generator
        return Programmer(self.generator, {"params": variables["params"]["generator"]}, key)

    @nn.nowrap
    def answer(
        self, variables: Variables, batch: Batch, ids: Int[Array, "b t"], key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "b *pixels classes"], Any]:
        """Return the logits and any changed statistics. With a `key` it is in training mode."""
        rngs = {} if key is None else {"dropout": key}
        return self.apply(variables, batch, ids, bool(rngs), method="logits", rngs=rngs, mutable=["batch_stats"])


def build_reasoner(config: ConfigDict, vocabularies: Vocabularies, from_pixels: bool) -> Reasoner:
    model, dtype, (words, functions, answers) = config.model, jnp.dtype(config.precision), map(len, vocabularies)
    text = TextSpec(*(model.text[key] for key in TextSpec._fields))
    classifier = ClassifierSpec(**model.classifier)._replace(hidden=tuple(model.classifier.hidden))
    shared = classifier, EyeSpec(tuple(model.pixels.channels), model.pixels.tower) if from_pixels else None, dtype
    mask = MaskSpec(tuple(model.mask.size), tuple(model.mask.widths)) if draws_masks(config) else None
    reader = LetterReader(LetterSpec(**model.tokens), dtype) if reads_letters(config) else None
    generator = engine = baseline = None
    if has_generator(config):
        generator = Generator(words, functions, text, dtype)
    if has_engine(config):
        engine = Engine(
            (*RESERVED_TOKENS, *vocabularies.functions.tokens), answers, EngineSpec(**model.engine), *shared, mask
        )
    if model.architecture in BASELINES:
        baseline = Baseline(model.architecture, words, answers, text, BaselineSpec(**model.baseline), *shared)
    return Reasoner(generator, engine, baseline, reader)
