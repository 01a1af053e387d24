"""The recognisers: an image encoder under a transformer or a recurrent decoder."""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int, UInt8
from ml_collections import ConfigDict

from jtrain.nn import decoding
from jtrain.nn.decoding import Cache
from jtrain.nn.dropout import Dropout
from jtrain.nn.recurrent import AdditiveAttention, Gru
from jtrain.nn.transformer import Decoder, TransformerSpec, scale_and_place
from jtrain.recipes.ocr.defaults import is_compact
from jtrain.recipes.ocr.encoders import CompactEncoder, Frames, GruEncoder, ImageEncoder, TransformerEncoder

NextLogits = Callable[
    [Int[Array, " rows"], Int[Array, ""], Float[Array, " rows"] | None, Cache], tuple[Float[Array, "rows v"], Cache]
]
"""Takes the previous tokens, their position, the frames to attend around, and the cache."""


class Recogniser(nn.Module):
    """An image encoder under a decoder that attends to it."""

    encoder: ImageEncoder
    vocabulary_size: int

    def encode(self, images: UInt8[Array, "b h w c"], widths: Int[Array, " b"], *, training: bool) -> Frames:
        return self.encoder(images, widths, training=training)

    def follow(
        self, frames: Frames, previous: Int[Array, "b t"], centres: Float[Array, "b t"] | None, *, training: bool
    ) -> Float[Array, "b t v"]:
        """Return the logits of each token given the true ones before it. `centres` are frames to attend around."""
        raise NotImplementedError

    def stepper(self, frames: Frames, beam: int, max_length: int) -> tuple[NextLogits, Cache]:
        """Return `follow` for one token at a time, on `beam` rows for each line, and the cache that it starts from."""
        raise NotImplementedError

    def __call__(
        self, images: UInt8[Array, "b h w c"], widths: Int[Array, " b"], previous: Int[Array, "b t"], *, training: bool
    ) -> tuple[Frames, Float[Array, "b t v"]]:
        frames = self.encode(images, widths, training=training)
        return frames, self.follow(frames, previous, None, training=training)


class TransformerRecogniser(Recogniser):
    spec: TransformerSpec
    decoder_layers: int
    embedding_deviation: float
    input_dropout: float

    def setup(self) -> None:
        initialise = nn.initializers.normal(self.embedding_deviation)
        self.embed = nn.Embed(self.vocabulary_size, self.spec.features, self.spec.dtype, embedding_init=initialise)
        self.dropout = Dropout(self.input_dropout)
        self.decoder = Decoder(self.spec, self.decoder_layers)
        self.output = self.spec.dense(self.vocabulary_size)

    def follow(
        self, frames: Frames, previous: Int[Array, "b t"], centres: Float[Array, "b t"] | None, *, training: bool
    ) -> Float[Array, "b t v"]:
        positions, memory = jnp.arange(previous.shape[1]), self.decoder.remember(frames.memory, frames.mask)
        x = self.dropout(scale_and_place(self.embed(previous), positions), training=training)
        return self.output(self.decoder(x, positions, memory, None, centres, training=training)[0])

    def stepper(self, frames: Frames, beam: int, max_length: int) -> tuple[NextLogits, Cache]:
        memory = self.decoder.remember(frames.memory, frames.mask)
        memory = decoding.for_each_hypothesis(memory, beam)

        def next_logits(
            tokens: Int[Array, " rows"], position: Int[Array, ""], centres: Float[Array, " rows"] | None, cache: Cache
        ) -> tuple[Float[Array, "rows v"], Cache]:
            x = scale_and_place(self.embed(tokens[:, None]), position[None])
            centres = None if centres is None else centres[:, None]
            x, cache = self.decoder(x, position[None], memory, cache, centres, training=False)
            return self.output(x[:, 0]), cache

        return next_logits, self.decoder.empty_cache(memory.mask.shape[0], max_length)


class GruRecogniser(Recogniser):
    """VietOCR's seq2seq. Each step attends from the state before it."""

    encoder: GruEncoder
    hidden: int
    embedding: int
    input_dropout: float
    dtype: DTypeLike

    def setup(self) -> None:
        self.embed = nn.Embed(
            self.vocabulary_size, self.embedding, self.dtype, embedding_init=nn.initializers.normal(1)
        )
        self.dropout = Dropout(self.input_dropout)
        self.bridge = nn.Dense(self.hidden, dtype=self.dtype)
        self.attention = AdditiveAttention(self.hidden, self.dtype)
        self.decoder = Gru(self.embedding + 2 * self.encoder.hidden, self.hidden, self.dtype)
        self.output = nn.Dense(self.vocabulary_size, dtype=self.dtype)

    def _advance(
        self, state: Float[Array, "b d"], embedded: Float[Array, "b e"], keys: Float[Array, "b s d"], frames: Frames
    ) -> tuple[Float[Array, "b d"], Float[Array, "b d+m+e"]]:
        """Return the new state, and what the output layer reads."""
        context, _ = self.attention(state, keys, frames.memory, frames.mask)
        state = self.decoder.step(jnp.concatenate([embedded, context], axis=-1), state)
        return state, jnp.concatenate([state, context, embedded], axis=-1)

    def follow(
        self, frames: Frames, previous: Int[Array, "b t"], centres: Float[Array, "b t"] | None, *, training: bool
    ) -> Float[Array, "b t v"]:
        embedded, keys = self.dropout(self.embed(previous), training=training), self.attention.keys(frames.memory)
        over_tokens = nn.scan(
            lambda model, state, token: model._advance(state, token, keys, frames),
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=1,
            out_axes=1,
        )
        return self.output(over_tokens(self, jnp.tanh(self.bridge(frames.summary)), embedded)[1])

    def stepper(self, frames: Frames, beam: int, max_length: int) -> tuple[NextLogits, Cache]:
        keys = self.attention.keys(frames.memory)
        keys, frames = decoding.for_each_hypothesis((keys, frames), beam)

        def next_logits(
            tokens: Int[Array, " rows"], position: Int[Array, ""], centres: Float[Array, " rows"] | None, state: Cache
        ) -> tuple[Float[Array, "rows v"], Cache]:
            state, read = self._advance(state, self.embed(tokens), keys, frames)
            return self.output(read), state

        return next_logits, jnp.tanh(self.bridge(frames.summary))


def build_recogniser(config: ConfigDict, vocabulary_size: int) -> Recogniser:
    keys, dtype, compact = config.model, jnp.dtype(config.precision), is_compact(config)
    spec = TransformerSpec(keys.features, keys.heads, keys.feedforward, keys.dropout, compact, dtype, config.remat)
    image = spec, tuple(keys.channels), tuple(keys.depths), tuple(map(tuple, keys.pools)), keys.encoder_dropout
    input_dropout = keys.dropout if keys.input_dropout is None else keys.input_dropout
    vietocr = *image, keys.backbone == "resnet", input_dropout
    if keys.head == "seq2seq":
        recurrent = GruEncoder(*vietocr, keys.encoder_hidden)
        return GruRecogniser(recurrent, vocabulary_size, keys.decoder_hidden, keys.embedding, input_dropout, dtype)
    # Embeddings are multiplied by sqrt(features). VietOCR's start at 1 all the same; ours end up at 1.
    encoder, deviation = (
        (CompactEncoder(*image, keys.encoder_layers, vocabulary_size, keys.guided), keys.features**-0.5)
        if compact
        else (TransformerEncoder(*vietocr, keys.encoder_layers), 1)
    )
    return TransformerRecogniser(encoder, vocabulary_size, spec, keys.decoder_layers, deviation, input_dropout)
