"""The ways in which the decoder is run: on given words, on its own best ones, and on samples."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jtrain.core.recipe import Variables
from jtrain.data.vocabulary import END, START
from jtrain.nn import decoding
from jtrain.recipes.caption.encoders import Heard
from jtrain.recipes.caption.model import Captioner


@dataclasses.dataclass(frozen=True)
class Writer:
    """A model with its variables. With a `key` it is in training mode."""

    model: Captioner
    variables: Variables
    key: PRNGKeyArray | None = None

    def encode(self, frames: Float[Array, "b time mels"], lengths: Int[Array, " b"]) -> tuple[Heard, Variables]:
        heard, changed = self._apply("encode", 0, frames, lengths, mutable=["batch_stats"])
        return heard, dict(changed)

    def follow(
        self, heard: Heard, targets: Int[Array, "b t"]
    ) -> tuple[Float[Array, "b t v"], Float[Array, "b t s"] | None]:
        """Return each target's logits given the true words before it, and any attention."""
        return self._apply("follow", 1, heard, decoding.previous_tokens(targets, START), mutable=["intermediates"])[0]

    def follow_partly(
        self, heard: Heard, targets: Int[Array, "b t"], is_forced: Bool[Array, " t"]
    ) -> Float[Array, "b t v"]:
        """Where a position is not forced, its input is the model's own likeliest word (Bengio et al., 2015)."""
        next_scores, cache = self._stepper(heard, targets.shape[1])

        def advance(carry: tuple[Array, decoding.Cache], position: tuple[Array, ...]) -> tuple[tuple, Array]:
            (own, cache), (index, true, forced) = carry, position
            scores, cache = next_scores(jnp.where(forced, true, own), index, cache)
            return (scores.argmax(-1), cache), scores

        previous = decoding.previous_tokens(targets, START).T
        _, scores = lax.scan(advance, (previous[0], cache), (jnp.arange(len(previous)), previous, is_forced))
        return scores.swapaxes(0, 1)

    def search(self, heard: Heard, real: Bool[Array, " b"], length: int, beam: int = 1) -> decoding.Decoded:
        next_scores, cache = self._stepper(decoding.for_each_hypothesis(heard, beam), length)
        return decoding.search(next_scores, cache, jnp.where(real, length, 0), length, START, END, beam)

    def sample(self, heard: Heard, key: PRNGKeyArray, length: int, temperature: float) -> decoding.Sampled:
        return decoding.sample(*self._stepper(heard, length, temperature), key, len(heard.mask), length, START, END)

    def _stepper(self, heard: Heard, length: int, temperature: float = 1) -> tuple[decoding.NextScores, decoding.Cache]:
        context, cache = self.model.apply(self.variables, heard, length, method="begin")

        def next_scores(previous: Array, position: Array, cache: decoding.Cache) -> tuple[Array, decoding.Cache]:
            logits, cache = self._apply("step", position + 2, context, cache, previous, position)
            return jax.nn.log_softmax(logits / temperature), cache

        return next_scores, cache

    def _apply(self, method: str, stream: Int[Array, ""] | int, *arguments: Any, **options: Any) -> Any:
        rngs = {} if self.key is None else {"dropout": jax.random.fold_in(self.key, stream)}
        return self.model.apply(self.variables, *arguments, method=method, training=bool(rngs), rngs=rngs, **options)
