"""The program generator, which translates a question into a program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int, PRNGKeyArray, Scalar

from jtrain.contract.recipe import Batch, Variables
from jtrain.data.vocabulary import END, START
from jtrain.nn.decoding import autoregressive
from jtrain.nn.decoding.autoregressive import Cache, Decoded, MarkedScores, Sampled
from jtrain.nn.decoding.ensembles import mean_decoder
from jtrain.nn.layers.recurrent import LstmState
from jtrain.nn.lean_scan import Keep, lean_scan
from jtrain.recipes.clevr.config import DecodeConfig, TextConfig
from jtrain.recipes.clevr.models.layers import Ids, InputGates, TextEncoder


class Generator(nn.Module):
    """An LSTM encoder and decoder. `words` and `functions` are the sizes of the two vocabularies."""

    words: int
    functions: int
    settings: TextConfig
    dtype: DTypeLike

    def setup(self) -> None:
        self.encoder = TextEncoder(self.words, self.settings, 0, self.dtype)
        self.decoder = TextEncoder(self.functions, self.settings, self.settings.hidden, self.dtype)
        self.output = nn.Dense(self.functions, dtype=self.dtype)

    def __call__(self, questions: Ids, previous: Ids, training: bool) -> Float[Array, "b l v"]:
        """Return the logits of the token after each of `previous`."""
        states = self.decoder(previous, self.encoder.encode(questions, training), training)
        return self.output(states).astype(jnp.float32).swapaxes(0, 1)

    def start(self, questions: Ids, beam: int, training: bool) -> tuple[InputGates, list[LstmState]]:
        """Encode the questions. Return the decoder's inputs and first state, with `beam` rows for each question."""
        return self.decoder.start(autoregressive.tile_beams(self.encoder.encode(questions, training), beam))

    def step(
        self, previous: Int[Array, " b"], gates: InputGates, states: list[LstmState], keep: Keep, training: bool
    ) -> tuple[Float[Array, "b v"], list[LstmState]]:
        states = self.decoder.step(previous, gates, states, keep, training)
        return keep(self.output(states[-1][0])).astype(jnp.float32), states


class BoundGenerator(NamedTuple):
    """A generator bound to its variables, with the three ways to run it. Given a `key`, it applies dropout."""

    model: Generator
    variables: Variables
    key: PRNGKeyArray | None

    def teacher_force(self, questions: Ids, previous: Ids) -> Float[Array, "b l v"]:
        return self._apply("__call__", 0, questions, previous)

    def search(self, batch: Batch, decode: DecodeConfig, others: Sequence["BoundGenerator"] = ()) -> Decoded:
        """Decode the batch's questions, greedily or by beam search, and in an ensemble with any `others`."""
        limits = jnp.where(batch["mask"], decode.max_length, 0)
        decoders = [generator._decoder(batch["question"], decode.beam, 1) for generator in (self, *others)]
        next_scores, cache = mean_decoder([(autoregressive.without_marks(step), cache) for step, cache in decoders])
        return autoregressive.search(next_scores, cache, limits, decode.max_length, START, END, decode.beam)

    def sample(self, questions: Ids, key: PRNGKeyArray, length: int, temperature: float) -> Sampled:
        """Sample programs, with their log-probabilities, for REINFORCE."""
        next_scores, cache = self._decoder(questions, 1, temperature)
        return autoregressive.sample_with(lean_scan, next_scores, cache, key, len(questions), length, START, END)

    def _decoder(self, questions: Ids, beam: int, temperature: float) -> tuple[MarkedScores, Cache]:
        gates, cache = self._apply("start", 0, questions, beam)

        def next_scores(previous: Array, position: Array, states: Cache, keep: Keep) -> tuple[Array, Cache]:
            logits, states = self._apply("step", position + 1, previous, gates, states, keep)
            return jax.nn.log_softmax(logits / temperature), states

        return next_scores, cache

    def _apply(self, method: str, stream: Scalar | int, *arguments: Any) -> Any:
        rngs = {} if self.key is None else {"dropout": jax.random.fold_in(self.key, stream)}
        return self.model.apply(self.variables, *arguments, bool(rngs), method=method, rngs=rngs)
