"""The two recognisers: an image encoder of either kind, under one attention decoder."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, UInt8

from jtrain.data.vocabulary import END, START
from jtrain.nn import decoding
from jtrain.nn.conv import Conv
from jtrain.nn.dropout import Dropout
from jtrain.nn.transformer import Decoder, Encoder, TransformerSpec, position_code
from jtrain.nn.vgg import Vgg, length_mask

PATCH = 2
"""The compact encoder folds squares of this side into channels before its first convolution."""


class Frames(NamedTuple):
    """A line as a sequence, left to right."""

    memory: Float[Array, "b s d"]
    mask: Bool[Array, "b s"]
    ctc_logits: Float[Array, "b s v"] | None


class ImageEncoder(nn.Module):
    spec: TransformerSpec
    channels: Sequence[int]
    depths: Sequence[int]
    pools: Sequence[Sequence[int]]
    layers: int
    image_dropout: float

    @nn.nowrap
    def vgg(self, pooling: Literal["mean", "max"], use_bias: bool) -> Vgg:
        stages = self.channels, self.depths, self.pools
        return Vgg(*stages, pooling, use_bias, self.spec.dtype, self.spec.remat, name="backbone")


class CompactEncoder(ImageEncoder):
    """A few narrow 2-D convolutions, residual 1-D ones along the line, and a CTC head."""

    vocabulary_size: int

    @nn.compact
    def __call__(self, images: UInt8[Array, "b h w c"], widths: Int[Array, " b"], *, training: bool) -> Frames:
        spec = self.spec
        batch, height, width, _ = images.shape
        x = _standardise(images, widths)[:, :, : width - width % PATCH].astype(spec.dtype)
        x = x.reshape(batch, height // PATCH, PATCH, width // PATCH, -1).swapaxes(2, 3)
        x = x.reshape(*x.shape[:3], -1)
        x, lengths = self.vgg("max", use_bias=False)(x, widths // PATCH, training=training)
        x = x.swapaxes(1, 2).reshape(batch, x.shape[2], -1)
        x = spec.dense(spec.features, "project")(Dropout(self.image_dropout)(x, training=training))
        mask = length_mask(lengths, x.shape[1])
        for index in range(self.layers):
            inner = jnp.where(mask[..., None], spec.layer_norm(f"context_norm_{index}")(x), 0)
            inner = Conv(spec.features, (1, 5), dtype=spec.dtype, name=f"context_{index}")(inner[:, None])[:, 0]
            x += Dropout(spec.dropout)(nn.relu(inner), training=training)
        x = spec.layer_norm("norm")(x)
        memory = x + position_code(jnp.arange(x.shape[1]), spec.features).astype(spec.dtype)
        return Frames(memory, mask, spec.dense(self.vocabulary_size, "ctc")(x))


class VietocrEncoder(ImageEncoder):
    """VietOCR's VGG, read column by column into a transformer encoder."""

    def setup(self) -> None:
        self.backbone = self.vgg("mean", use_bias=True)
        self.backbone_dropout, self.dropout = Dropout(self.image_dropout), Dropout(self.spec.dropout)
        self.project = nn.Dense(
            self.spec.features,
            dtype=self.spec.dtype,
            kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),
        )
        self.transformer = Encoder(self.spec, self.layers)

    def features(
        self, images: UInt8[Array, "b h w 3"], widths: Int[Array, " b"], *, training: bool
    ) -> tuple[Float[Array, "b s d"], Bool[Array, "b s"]]:
        x, columns = self.backbone(images.astype(jnp.float32) / 255, widths, training=training)
        x = self.project(self.backbone_dropout(x, training=training))
        batch, rows, width, features = x.shape
        return x.swapaxes(1, 2).reshape(batch, width * rows, features), length_mask(columns * rows, width * rows)

    def __call__(self, images: UInt8[Array, "b h w 3"], widths: Int[Array, " b"], *, training: bool) -> Frames:
        x, mask = self.features(images, widths, training=training)
        x = self.dropout(_scale_and_place(x, jnp.arange(x.shape[1])), training=training)
        return Frames(self.transformer(x, mask, training=training), mask, None)


class Recogniser(nn.Module):
    encoder: ImageEncoder
    spec: TransformerSpec
    decoder_layers: int
    vocabulary_size: int
    embedding_deviation: float

    def setup(self) -> None:
        initialise = nn.initializers.normal(self.embedding_deviation)
        self.embed = nn.Embed(self.vocabulary_size, self.spec.features, self.spec.dtype, embedding_init=initialise)
        self.dropout = Dropout(self.spec.dropout)
        self.decoder = Decoder(self.spec, self.decoder_layers)
        self.output = self.spec.dense(self.vocabulary_size)

    def encode(self, images: UInt8[Array, "b h w c"], widths: Int[Array, " b"]) -> Frames:
        return self.encoder(images, widths, training=False)

    def __call__(
        self, images: UInt8[Array, "b h w c"], widths: Int[Array, " b"], previous: Int[Array, "b t"], *, training: bool
    ) -> tuple[Frames, Float[Array, "b t v"]]:
        """Return the frames, and the logits of each token given the true ones before it."""
        frames = self.encoder(images, widths, training=training)
        positions = jnp.arange(previous.shape[1])
        x = self.dropout(_scale_and_place(self.embed(previous), positions), training=training)
        x, _ = self.decoder(x, positions, self.decoder.remember(frames.memory, frames.mask), training=training)
        return frames, self.output(x)

    def spell(self, frames: Frames, limits: Int[Array, " b"], max_length: int, beam: int) -> decoding.Decoded:
        """Decode with the attention decoder, one cached step for each token."""
        memory = self.decoder.remember(frames.memory, frames.mask)
        memory = jax.tree.map(lambda x: jnp.repeat(x, beam, axis=0), memory)

        def next_logits(
            tokens: Int[Array, " rows"], position: Int[Array, ""], cache: decoding.Cache
        ) -> tuple[Float[Array, "rows v"], decoding.Cache]:
            x = _scale_and_place(self.embed(tokens[:, None]), position[None])
            x, cache = self.decoder(x, position[None], memory, cache, training=False)
            return self.output(x[:, 0]), cache

        cache = self.decoder.empty_cache(len(limits) * beam, max_length)
        if beam == 1:
            return decoding.greedy(next_logits, cache, limits, max_length, START, END)
        return decoding.beam_search(next_logits, cache, limits, max_length, START, END, beam)


def _scale_and_place(x: Float[Array, "b t d"], positions: Int[Array, " t"]) -> Float[Array, "b t d"]:
    features = x.shape[-1]
    return x * features**0.5 + position_code(positions, features).astype(x.dtype)


def _standardise(images: UInt8[Array, "b h w c"], widths: Int[Array, " b"]) -> Float[Array, "b h w c"]:
    """Give each line zero mean and unit contrast, so that faded print looks like fresh print."""
    x = images.astype(jnp.float32) / 255
    inside = length_mask(widths, x.shape[2])[:, None, :, None]
    count = jnp.maximum(widths, 1)[:, None, None, None] * x.shape[1] * x.shape[3]
    centred = jnp.where(inside, x - jnp.where(inside, x, 0).sum((1, 2, 3), keepdims=True) / count, 0)
    # The floor keeps the grain of blank paper from being blown up into strokes.
    return centred * jax.lax.rsqrt(jnp.square(centred).sum((1, 2, 3), keepdims=True) / count + 0.02**2)
