"""An audio encoder and a word decoder, joined."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from jtrain.nn.decoding import Cache
from jtrain.nn.dropout import Dropout
from jtrain.nn.transformer import TransformerSpec
from jtrain.recipes.caption.decoders import AttentionDecoder, Context, GruDecoder, TransformerDecoder
from jtrain.recipes.caption.defaults import model_settings
from jtrain.recipes.caption.encoders import Cnn10, Crnn, Heard

WORD_VECTORS = "embed/embedding"
TOKEN_AXES = {f"params/{WORD_VECTORS}": 0, "params/output/kernel": 1, "params/output/bias": 0}
"""The weights that have a row for each word, and along which axis."""


class Captioner(nn.Module):
    encoder: Crnn | Cnn10
    decoder: GruDecoder | AttentionDecoder | TransformerDecoder
    vocabulary_size: int
    embedding: int
    vector_size: int
    """Where it is not `embedding`, as with pretrained word vectors, a linear layer follows the look-up."""
    word_dropout: float
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        self.embed = nn.Embed(self.vocabulary_size, self.vector_size, dtype=self.dtype)
        self.projection = nn.Dense(self.embedding, dtype=self.dtype)
        self.dropout = Dropout(self.word_dropout)
        self.output = nn.Dense(self.vocabulary_size, dtype=self.dtype)

    def __call__(
        self, frames: Float[Array, "b time mels"], lengths: Int[Array, " b"], previous: Int[Array, "b t"]
    ) -> Float[Array, "b t v"]:
        return self.follow(self.encode(frames, lengths, training=False), previous, training=False)[0]

    def encode(self, frames: Float[Array, "b time mels"], lengths: Int[Array, " b"], *, training: bool) -> Heard:
        return self.encoder(frames, lengths, training=training)

    def follow(
        self, heard: Heard, previous: Int[Array, "b t"], *, training: bool
    ) -> tuple[Float[Array, "b t v"], Float[Array, "b t s"] | None]:
        """Return the logits of the word after each of `previous`, and any attention."""
        states, attention = self.decoder.follow(heard, self._words(previous, training), training)
        return self.output(states).astype(jnp.float32), attention

    def begin(self, heard: Heard, length: int) -> tuple[Context, Cache]:
        return self.decoder.begin(heard, length)

    def step(
        self, context: Context, cache: Cache, previous: Int[Array, " b"], position: Int[Array, ""], *, training: bool
    ) -> tuple[Float[Array, "b v"], Cache]:
        state, cache = self.decoder.step(context, cache, self._words(previous, training), position, training)
        return self.output(state).astype(jnp.float32), cache

    def _words(self, ids: Int[Array, "*shape"], training: bool) -> Float[Array, "*shape e"]:
        words = self.embed(ids)
        return self.dropout(words if self.vector_size == self.embedding else self.projection(words), training=training)


def build_captioner(config: ConfigDict, vocabulary_size: int, vector_size: int | None) -> Captioner:
    model, dtype = model_settings(config), jnp.dtype(config.precision)
    channels, pools = tuple(model.channels), tuple(map(tuple, model.pools))
    encoder_class: type[Crnn | Cnn10] = Crnn if model.encoder == "crnn" else Cnn10
    encoder = encoder_class(channels, pools, model.encoder_dropout, model.encoder_hidden, dtype, config.remat)
    decoder: GruDecoder | AttentionDecoder | TransformerDecoder
    if model.decoder == "transformer":
        spec = TransformerSpec(
            model.embedding, model.heads, model.feedforward, model.dropout, False, dtype, config.remat
        )
        decoder = TransformerDecoder(spec, model.decoder_layers)
    else:
        sizes = model.embedding + encoder.features, model.decoder_hidden, dtype
        decoder = GruDecoder(*sizes) if model.decoder == "gru" else AttentionDecoder(*sizes)
    return Captioner(
        encoder, decoder, vocabulary_size, model.embedding, vector_size or model.embedding, model.dropout, dtype
    )
