"""Connectionist temporal classification: its loss, its best path, and what it says of a text's next token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jtrain.nn.decoding import Decoded

# Stands for log 0, which would turn sums and differences into NaN.
_NEVER = -1e5


class Prefixes(NamedTuple):
    """For `k` beginnings of each line's text: the log-probability that its first 0, 1, ... s frames spell just that."""

    ending_in_blank: Float[Array, "b k s+1"]
    ending_in_token: Float[Array, "b k s+1"]
    last_token: Int[Array, "b k"]
    """The blank, for the empty text."""


class Emissions(NamedTuple):
    """Each frame's distribution over tokens. Padded frames are surely blank, so they change no text's probability."""

    log_probabilities: Float[Array, "b s v"]
    frame_mask: Bool[Array, "b s"]
    blank_id: int

    @classmethod
    def of(cls, logits: Float[Array, "b s v"], frame_mask: Bool[Array, "b s"], blank_id: int) -> "Emissions":
        padding = jnp.where(jnp.arange(logits.shape[-1]) == blank_id, 0, _NEVER)
        log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
        return cls(jnp.where(frame_mask[..., None], log_probabilities, padding), frame_mask, blank_id)

    def empty_prefixes(self, count: int) -> Prefixes:
        blanks = jnp.pad(self.log_probabilities[..., self.blank_id].cumsum(1), ((0, 0), (1, 0)))
        blanks = jnp.repeat(blanks[:, None], count, axis=1)
        return Prefixes(blanks, jnp.full_like(blanks, _NEVER), jnp.full(blanks.shape[:2], self.blank_id))

    def extend(self, prefixes: Prefixes, tokens: Int[Array, "b k"]) -> Prefixes:
        # The same token twice needs a blank in between.
        joinable = jnp.where((tokens == prefixes.last_token)[..., None], _NEVER, prefixes.ending_in_token)
        in_token = _absorb(jnp.logaddexp(prefixes.ending_in_blank, joinable), self._of_tokens(tokens))
        return Prefixes(_absorb(in_token, self.log_probabilities[:, None, :, self.blank_id]), in_token, tokens)

    def next_tokens(self, prefixes: Prefixes, end_id: int) -> Float[Array, "b k v"]:
        """Return the log-probability of each token to follow, over all alignments (Watanabe et al., 2017)."""
        anyhow = jnp.logaddexp(prefixes.ending_in_blank, prefixes.ending_in_token)
        top = anyhow.max(-1, keepdims=True)
        totals = jnp.exp(anyhow[..., :-1] - top) @ jnp.exp(self.log_probabilities)
        scores = jnp.log(jnp.maximum(totals, jnp.finfo(jnp.float32).tiny)) + top
        again = jax.nn.logsumexp(prefixes.ending_in_blank[..., :-1] + self._of_tokens(prefixes.last_token), axis=-1)
        ids = jnp.arange(scores.shape[-1])
        scores = jnp.where(ids == prefixes.last_token[..., None], again[..., None], scores)
        scores = jnp.where(ids == self.blank_id, -1e30, scores)
        return jax.nn.log_softmax(jnp.where(ids == end_id, anyhow[..., -1:], scores))

    def next_frames(self, prefixes: Prefixes) -> Float[Array, "b k"]:
        """Return the expected frame at which the next token starts, if there is one."""
        blank = self.log_probabilities[:, None, :, self.blank_id]
        written = -jnp.expm1(blank)
        other = written - jnp.exp(self._of_tokens(prefixes.last_token))
        # The floors are above the rounding error of the differences.
        after_blank = prefixes.ending_in_blank[..., :-1] + jnp.log(jnp.maximum(written, 1e-5))
        after_token = prefixes.ending_in_token[..., :-1] + jnp.log(jnp.maximum(other, 1e-5))
        weights = jax.nn.softmax(jnp.where(self.frame_mask[:, None], jnp.logaddexp(after_blank, after_token), -1e30))
        return (weights * jnp.arange(weights.shape[-1])).sum(-1)

    def _of_tokens(self, tokens: Int[Array, "b k"]) -> Float[Array, "b k s"]:
        return jnp.take_along_axis(self.log_probabilities.swapaxes(1, 2), tokens[..., None], axis=1)


def _absorb(arrivals: Float[Array, "b k s+1"], stays: Float[Array, "b #k s"]) -> Float[Array, "b k s+1"]:
    """Solve x[s + 1] = (x[s] + arrivals[s]) * stays[s] from x[0] = 0, in logarithms."""

    def advance(x: Float[Array, "b k"], frame: tuple[Array, Array]) -> tuple[Float[Array, "b k"], Float[Array, "b k"]]:
        x = jnp.logaddexp(x, frame[0]) + frame[1]
        return x, x

    frames = jnp.moveaxis(arrivals[..., :-1], -1, 0), jnp.moveaxis(stays, -1, 0)
    _, values = lax.scan(advance, jnp.full(arrivals.shape[:2], _NEVER, arrivals.dtype), frames)
    return _with_frame_zero(values, _NEVER)


def _with_frame_zero(values: Float[Array, "s b k"], first: Float[Array, " k"] | float) -> Float[Array, "b k s+1"]:
    return jnp.moveaxis(jnp.concatenate([jnp.broadcast_to(first, values[:1].shape), values]), 0, -1)


class Alignment(NamedTuple):
    losses: Float[Array, " b"]
    """0 for a label that does not fit. Optax alone would give it about 1e5, which swamps the batch."""
    fits: Bool[Array, " b"]
    prefixes: Prefixes
    """What comes before each of the label's positions. No gradient passes through these."""


def align(
    logits: Float[Array, "b s v"],
    frame_mask: Bool[Array, "b s"],
    labels: Int[Array, "b t"],
    label_mask: Bool[Array, "b t"],
    blank_id: int,
) -> Alignment:
    repeats = (labels[:, 1:] == labels[:, :-1]) & label_mask[:, 1:]
    fits = label_mask.sum(1) + repeats.sum(1) <= frame_mask.sum(1)
    frame_padding, label_padding = (~frame_mask).astype(jnp.float32), (~label_mask).astype(jnp.float32)
    losses, in_blank, in_token = optax.ctc_loss_with_forward_probs(
        logits.astype(jnp.float32), frame_padding, labels, label_padding, blank_id=blank_id, log_epsilon=_NEVER
    )
    in_token = jnp.pad(in_token[..., :-1], ((0, 0), (0, 0), (1, 0)), constant_values=_NEVER)
    prefixes = Prefixes(
        _with_frame_zero(in_blank[..., :-1], jnp.where(jnp.arange(labels.shape[1]) == 0, 0.0, _NEVER)),
        _with_frame_zero(in_token, _NEVER),
        jnp.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=blank_id),
    )
    return Alignment(jnp.where(fits, losses, 0), fits, lax.stop_gradient(prefixes))


def best_path(
    logits: Float[Array, "b s v"], frame_mask: Bool[Array, "b s"], max_length: int, blank_id: int, end_id: int
) -> Decoded:
    """Take each frame's likeliest token, merge repeats and drop blanks.

    A token's probability is its highest over the frames that it spans. The end token is appended as the stepwise
    decoders emit it, with the probability of the least certain frame.
    """
    batch, frames, _ = logits.shape
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    best, certainty = probabilities.argmax(-1), probabilities.max(-1)
    written = frame_mask & (best != blank_id)
    starts = written & (best != jnp.pad(best[:, :-1], ((0, 0), (1, 0)), constant_values=blank_id))
    counts = starts.sum(1)
    size = jax.core.min_dim(max_length, frames + 1)
    rows = jnp.arange(batch)
    slots = rows[:, None], jnp.where(written, starts.cumsum(1) - 1, size)

    def gather(values: Float[Array, "b s"], last: Float[Array, " b"] | int) -> Float[Array, "b size"]:
        merged = jnp.zeros((batch, size), values.dtype).at[slots].max(values, mode="drop")
        return merged.at[rows, counts].set(last, mode="drop")

    least = jnp.where(frame_mask, certainty, 1).min(1)
    return Decoded(gather(best, end_id), gather(certainty, least), jnp.minimum(counts + 1, size), counts >= size)
