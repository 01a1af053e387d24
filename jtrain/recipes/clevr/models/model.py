"""The whole model: whichever of the networks a config asks for."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from jtrain.contract.recipe import Batch, Variables
from jtrain.recipes.clevr.config import ClevrConfig
from jtrain.recipes.clevr.data.tokens import Vocabularies
from jtrain.recipes.clevr.models.baselines import Baseline
from jtrain.recipes.clevr.models.engine import Engine
from jtrain.recipes.clevr.models.generator import BoundGenerator, Generator
from jtrain.recipes.clevr.models.letter_encoder import LetterEncoder
from jtrain.recipes.clevr.programs import RESERVED_TOKENS


class ClevrModel(nn.Module):
    """Holds the networks, whose field names begin their parameter paths. One that is not needed is None."""

    generator: Generator | None
    engine: Engine | None
    baseline: Baseline | None
    reader: LetterEncoder | None
    """The encoder of OCR letters. Stored parameter paths have this name."""

    def __call__(self, batch: Batch) -> None:
        """Call every network once, so that `init` creates its variables. Training runs them one at a time."""
        ids = jnp.ones((1, 1), jnp.int32)
        if self.generator:
            self.generator(ids, ids, False)
        if self.engine or self.baseline:
            self.logits(batch, ids, False)
        if self.reader:
            self.reader.reconstruct(batch)

    def logits(self, batch: Batch, ids: Int[Array, "b t"], training: bool) -> Float[Array, "b *pixels classes"]:
        """Run the engine on programs, or the baseline on questions."""
        if self.baseline:
            return self.baseline(batch.get("image"), ids, batch["mask"], training)
        assert self.engine
        letters = self.reader(batch) if self.reader else None
        return self.engine(batch["image"], ids, batch["mask"], training, letters)[0]

    @nn.nowrap
    def bind_generator(self, variables: Variables, key: PRNGKeyArray | None = None) -> BoundGenerator:
        assert self.generator
        return BoundGenerator(self.generator, {"params": variables["params"]["generator"]}, key)

    @nn.nowrap
    def answer(
        self, variables: Variables, batch: Batch, ids: Int[Array, "b t"], key: PRNGKeyArray | None = None
    ) -> tuple[Float[Array, "b *pixels classes"], Any]:
        """Return the logits and any updated batch statistics. Given a `key`, it runs in training mode."""
        rngs = {} if key is None else {"dropout": key}
        return self.apply(variables, batch, ids, bool(rngs), method="logits", rngs=rngs, mutable=["batch_stats"])


def build_model(settings: ClevrConfig, vocabularies: Vocabularies, from_pixels: bool) -> ClevrModel:
    """Build the networks that `model.architecture` and `model.task` call for."""
    model, dtype, (words, functions, answers) = settings.model, jnp.dtype(settings.precision), map(len, vocabularies)
    names = (*RESERVED_TOKENS, *vocabularies.functions.tokens)
    return ClevrModel(
        Generator(words, functions, model.text, dtype) if settings.has_generator else None,
        Engine(names, answers, model, from_pixels, dtype) if settings.has_engine else None,
        Baseline(words, answers, model, from_pixels, dtype) if settings.is_baseline else None,
        LetterEncoder(model.tokens, dtype) if settings.uses_letters else None,
    )
