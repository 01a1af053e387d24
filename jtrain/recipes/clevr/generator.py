"""The program generator: from a question to a program, one token at a time."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jtrain.core.recipe import Variables
from jtrain.data.vocabulary import END, START
from jtrain.nn import decoding
from jtrain.nn.recurrent import LstmState
from jtrain.recipes.clevr.layers import Reader, TextSpec

Questions = Int[Array, "b t"]


class Generator(nn.Module):
    words: int
    functions: int
    spec: TextSpec
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.encoder = Reader(self.words, self.spec, 0, self.dtype)
        self.decoder = Reader(self.functions, self.spec, self.spec.hidden, self.dtype)
        self.output = nn.Dense(self.functions, dtype=self.dtype)

    def __call__(self, questions: Questions, previous: Int[Array, "b l"], training: bool) -> Float[Array, "b l v"]:
        """Return the logits of the token after each of `previous`."""
        states = self.decoder(previous, self.encoder.summarise(questions, training), training)
        return self.output(states).astype(jnp.float32).swapaxes(0, 1)

    def begin(self, questions: Questions, training: bool) -> tuple[Float[Array, "b d"], list[LstmState]]:
        return self.encoder.summarise(questions, training), self.decoder.blank(len(questions))

    def step(
        self, previous: Int[Array, " b"], code: Float[Array, "b d"], states: list[LstmState], training: bool
    ) -> tuple[Float[Array, "b v"], list[LstmState]]:
        states = self.decoder.step(previous, code, states, training)
        return self.output(states[-1][0]).astype(jnp.float32), states


@dataclasses.dataclass(frozen=True)
class Programmer:
    """A generator with its variables. With a `key` it is in training mode."""

    model: Generator
    variables: Variables
    key: PRNGKeyArray | None = None

    def follow(self, questions: Questions, previous: Int[Array, "b l"]) -> Float[Array, "b l v"]:
        return self._apply("__call__", 0, questions, previous)

    def search(self, questions: Questions, real: Bool[Array, " b"], length: int, beam: int) -> decoding.Decoded:
        next_scores, cache = self._stepper(questions, beam, 1)
        return decoding.search(next_scores, cache, jnp.where(real, length, 0), length, START, END, beam)

    def sample(self, questions: Questions, key: PRNGKeyArray, length: int, temperature: float) -> decoding.Sampled:
        return decoding.sample(*self._stepper(questions, 1, temperature), key, len(questions), length, START, END)

    def _stepper(
        self, questions: Questions, beam: int, temperature: float
    ) -> tuple[decoding.NextScores, decoding.Cache]:
        code, blank = decoding.for_each_hypothesis(self._apply("begin", 0, questions), beam)

        def next_scores(previous: Array, position: Array, states: decoding.Cache) -> tuple[Array, decoding.Cache]:
            logits, states = self._apply("step", position + 1, previous, code, states)
            return jax.nn.log_softmax(logits / temperature), states

        return next_scores, blank

    def _apply(self, method: str, stream: Int[Array, ""] | int, *arguments: Any) -> Any:
        rngs = {} if self.key is None else {"dropout": jax.random.fold_in(self.key, stream)}
        return self.model.apply(self.variables, *arguments, bool(rngs), method=method, rngs=rngs)
