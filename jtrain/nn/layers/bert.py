"""BERT's encoder (Devlin et al., 2019), for inputs of a single segment."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jtrain.nn.layers.dropout import Dropout
from jtrain.nn.layers.remat import remat_if
from jtrain.nn.layers.transformer import Attention, Residual, TransformerSpec

SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
    "type_vocab_size",
)
"""The keys of Hugging Face's config.json that determine the parameters' shapes."""


class BertOutputs(NamedTuple):
    """The input embeddings, the last layer's hidden states, and the pooler's output for the first token."""

    embeddings: Float[Array, "b s d"]
    states: Float[Array, "b s d"]
    pooled: Float[Array, "b d"]


class _BertLayer(nn.Module):
    """A post-norm transformer layer with a GELU activation."""

    spec: TransformerSpec

    @nn.compact
    def __call__(self, x: Float[Array, "b s d"], mask: Bool[Array, "b s"], *, training: bool) -> Float[Array, "b s d"]:
        spec, attention = self.spec, Attention(self.spec, name="attention")
        attended = attention(x, attention.project(x), mask[:, None], training=training)
        x = Residual(spec, name="attention_residual").add_and_norm(x, attended, training)
        hidden = nn.gelu(spec.dense(spec.feedforward, "expand")(x), approximate=False)
        return Residual(spec, name="residual").add_and_norm(x, spec.dense(spec.features, "contract")(hidden), training)


class Bert(nn.Module):
    """The embeddings, `depth` transformer layers and the pooler. Create one with `build_bert`."""

    spec: TransformerSpec
    depth: int
    vocab_size: int
    positions: int
    segments: int

    @nn.compact
    def __call__(self, tokens: Int[Array, "b s"], mask: Bool[Array, "b s"], *, training: bool) -> BertOutputs:
        spec = self.spec
        x = nn.Embed(self.vocab_size, spec.features, name="words")(tokens)
        x += nn.Embed(self.positions, spec.features, name="positions").embedding[: tokens.shape[1]]
        x += nn.Embed(self.segments, spec.features, name="segments").embedding[0]
        x = embeddings = Dropout(spec.dropout)(spec.layer_norm("norm")(x), training=training)
        apply = remat_if(spec.remat and training, lambda layer, x: layer(x, mask, training=training))
        for index in range(self.depth):
            x = apply(_BertLayer(spec, name=f"layers_{index}"), x)
        return BertOutputs(embeddings, x, jnp.tanh(spec.dense(spec.features, "pooler")(x[:, 0])))


def build_bert(settings: Mapping[str, Any], dropout: float, dtype: DTypeLike, remat: bool) -> Bert:
    """Return the model that a Hugging Face config.json describes. `settings` needs `SIZES` and `layer_norm_eps`."""
    vocab_size, features, depth, heads, feedforward, positions, segments = (settings[size] for size in SIZES)
    spec = TransformerSpec(features, heads, feedforward, dropout, False, dtype, remat, settings["layer_norm_eps"])
    return Bert(spec, depth, vocab_size, positions, segments)
