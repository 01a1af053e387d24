"""Running the decoder: teacher forcing, scheduled sampling, greedy or beam search, and sampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jtrain.contract.recipe import Batch
from jtrain.data.vocabulary import END, START
from jtrain.nn.decoding.autoregressive import (
    Cache,
    Decoded,
    MarkedScores,
    Sampled,
    sample_with,
    search,
    shift_right,
    tile_beams,
    without_marks,
)
from jtrain.nn.decoding.ensembles import mean_decoder
from jtrain.nn.lean_scan import Keep, Scan, lean_scan, plain_scan
from jtrain.recipes.caption.models.decoders import Context, GruDecoder
from jtrain.recipes.caption.models.encoders import EncoderOutput
from jtrain.recipes.caption.models.model import Captioner, LogitsAndAttention
from jtrain.storage.weights import Variables


class BoundModel(NamedTuple):
    """A `Captioner` with its variables. It is in training mode if it has a dropout `key`."""

    model: Captioner
    variables: Variables
    key: PRNGKeyArray | None = None

    def encode(self, batch: Batch) -> tuple[EncoderOutput, Variables]:
        """Return the encoder's output and the updated BatchNorm statistics."""
        return self._apply("encode", 0, batch, mutable=["batch_stats"])

    def teacher_force(self, encoded: EncoderOutput, targets: Int[Array, "b t"]) -> LogitsAndAttention:
        """Return each target's logits given the true words before it, and the attention weights if there are any."""
        return self._apply("teacher_force", 1, encoded, shift_right(targets, START), mutable=["intermediates"])[0]

    def scheduled_sampling(
        self, encoded: EncoderOutput, targets: Int[Array, "b t"], is_forced: Bool[Array, " t"]
    ) -> Float[Array, "b t v"]:
        """Return log-probabilities, feeding the model's own prediction where not `is_forced` (Bengio et al., 2015)."""
        context, cache = self._start(encoded, targets.shape[1])

        def advance(carry: tuple[Array, Cache], inputs: tuple[Array, ...], keep: Keep) -> tuple[tuple, Array]:
            predicted, cache = carry
            position, true, forced = inputs
            logits, cache = self._step(context, cache, jnp.where(forced, true, predicted), position, keep)
            return (logits.argmax(-1), cache), logits

        previous = shift_right(targets, START).T
        initial, inputs = (previous[0], cache), (jnp.arange(len(previous)), previous, is_forced)
        return jax.nn.log_softmax(self._scan(advance, initial, inputs).swapaxes(0, 1))

    def search(self, encoded: EncoderOutput, mask: Bool[Array, " b"], length: int, beam: int = 1) -> Decoded:
        """Find the most likely captions of up to `length` tokens. Rows where `mask` is false are not decoded."""
        return search_together([(self, encoded)], mask, length, beam)

    def sample(self, encoded: EncoderOutput, key: PRNGKeyArray, length: int, temperature: float) -> Sampled:
        """Draw one caption for each clip, with a log-probability that can be differentiated."""
        next_scores, cache = self._step_function(encoded, length, temperature)
        return sample_with(self._scan, next_scores, cache, key, len(encoded.mask), length, START, END)

    def _step_function(self, encoded: EncoderOutput, length: int, temperature: float = 1) -> tuple[MarkedScores, Cache]:
        context, cache = self._start(encoded, length)

        def next_scores(previous: Array, position: Array, cache: Cache, keep: Keep) -> tuple[Array, Cache]:
            logits, cache = self._step(context, cache, previous, position, keep)
            return jax.nn.log_softmax(logits / temperature), cache

        return next_scores, cache

    @property
    def _scan(self) -> Scan:
        """A transformer marks none of its products, so `lean_scan` would compute them all again."""
        return lean_scan if isinstance(self.model.decoder, GruDecoder) else plain_scan

    def _start(self, encoded: EncoderOutput, length: int) -> tuple[Context, Cache]:
        return self.model.bind(self.variables).decoder.init_state(encoded, length)

    def _step(
        self, context: Context, cache: Cache, previous: Int[Array, " b"], position: Int[Array, ""], keep: Keep
    ) -> tuple[Float[Array, "b v"], Cache]:
        return self._apply("step", position + 2, context, cache, previous, position, keep)

    def _apply(self, method: str, stream: Int[Array, ""] | int, *arguments: Any, **options: Any) -> Any:
        rngs = {} if self.key is None else {"dropout": jax.random.fold_in(self.key, stream)}
        return self.model.apply(self.variables, *arguments, method=method, training=bool(rngs), rngs=rngs, **options)


def search_together(
    members: Sequence[tuple[BoundModel, EncoderOutput]], mask: Bool[Array, " b"], length: int, beam: int
) -> Decoded:
    """Search by the mean of several models' probabilities, each with its own encoding of the clips."""
    decoders = [model._step_function(tile_beams(encoded, beam), length) for model, encoded in members]
    next_scores, cache = mean_decoder([(without_marks(step), cache) for step, cache in decoders])
    return search(next_scores, cache, jnp.where(mask, length, 0), length, START, END, beam)
