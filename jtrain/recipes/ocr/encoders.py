"""From a line's pixels to a sequence of frames."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, UInt8

from jtrain.nn.conv import Conv
from jtrain.nn.dropout import Dropout
from jtrain.nn.recurrent import Gru, both_ways
from jtrain.nn.transformer import Encoder, TransformerSpec, position_code, scale_and_place
from jtrain.nn.vgg import Vgg, length_mask
from jtrain.recipes.ocr.resnet import Resnet

PATCH = 2
"""The compact encoder folds squares of this side into channels before its first convolution."""
LEAST_DEVIATION = 0.02
"""Keeps the grain of blank paper from being blown up into strokes when a line is standardised."""


class Frames(NamedTuple):
    """A line as a sequence, left to right."""

    memory: Float[Array, "b s d"]
    mask: Bool[Array, "b s"]
    ctc_logits: Float[Array, "b s v"] | None = None
    summary: Float[Array, "b d"] | None = None
    """A recurrent encoder's last states."""


class ImageEncoder(nn.Module):
    spec: TransformerSpec
    channels: Sequence[int]
    depths: Sequence[int]
    pools: Sequence[Sequence[int]]
    encoder_dropout: float

    @nn.nowrap
    def vgg(self, pooling: Literal["mean", "max"], use_bias: bool) -> Vgg:
        stages = self.channels, self.depths, self.pools
        return Vgg(*stages, pooling, use_bias, self.spec.dtype, self.spec.remat, name="backbone")


class CompactEncoder(ImageEncoder):
    """A few narrow 2-D convolutions, residual 1-D ones along the line, and a CTC head."""

    layers: int
    vocabulary_size: int
    guided: bool
    """Whether the decoder is told where to look, and so needs no position code."""

    @nn.compact
    def __call__(self, images: UInt8[Array, "b h w c"], widths: Int[Array, " b"], *, training: bool) -> Frames:
        spec = self.spec
        batch, height, width, _ = images.shape
        x = _standardise(images, widths)[:, :, : width - width % PATCH].astype(spec.dtype)
        x = x.reshape(batch, height // PATCH, PATCH, width // PATCH, -1).swapaxes(2, 3)
        x = x.reshape(*x.shape[:3], -1)
        x, lengths = self.vgg("max", use_bias=False)(x, widths // PATCH, training=training)
        x = x.swapaxes(1, 2).reshape(batch, x.shape[2], -1)
        x = spec.dense(spec.features, "project")(Dropout(self.encoder_dropout)(x, training=training))
        mask = length_mask(lengths, x.shape[1])
        for index in range(self.layers):
            inner = jnp.where(mask[..., None], spec.layer_norm(f"context_norm_{index}")(x), 0)
            inner = Conv(spec.features, (1, 5), dtype=spec.dtype, name=f"context_{index}")(inner[:, None])[:, 0]
            x += Dropout(spec.dropout)(nn.relu(inner), training=training)
        x = spec.layer_norm("norm")(x)
        memory = x if self.guided else x + position_code(jnp.arange(x.shape[1]), spec.features).astype(spec.dtype)
        return Frames(memory, mask, spec.dense(self.vocabulary_size, "ctc")(x))


class VietocrEncoder(ImageEncoder):
    """One of VietOCR's backbones, read column by column. A subclass adds the layers along the line."""

    uses_resnet: bool
    input_dropout: float

    def setup(self) -> None:
        self.dropout = Dropout(self.input_dropout)
        if self.uses_resnet:
            self.backbone: nn.Module = Resnet(self.spec.features, self.spec.dtype, self.spec.remat)
            return
        self.backbone = self.vgg("mean", use_bias=True)
        self.backbone_dropout = Dropout(self.encoder_dropout)
        self.project = nn.Dense(
            self.spec.features,
            dtype=self.spec.dtype,
            kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"),
        )

    def features(
        self, images: UInt8[Array, "b h w 3"], widths: Int[Array, " b"], *, training: bool
    ) -> tuple[Float[Array, "b s d"], Bool[Array, "b s"]]:
        x, columns = self.backbone(images.astype(jnp.float32) / 255, widths, training=training)
        if not self.uses_resnet:
            x = self.project(self.backbone_dropout(x, training=training))
        batch, rows, width, features = x.shape
        return x.swapaxes(1, 2).reshape(batch, width * rows, features), length_mask(columns * rows, width * rows)


class TransformerEncoder(VietocrEncoder):
    layers: int

    def setup(self) -> None:
        super().setup()
        self.transformer = Encoder(self.spec, self.layers)

    def __call__(self, images: UInt8[Array, "b h w 3"], widths: Int[Array, " b"], *, training: bool) -> Frames:
        x, mask = self.features(images, widths, training=training)
        x = self.dropout(scale_and_place(x, jnp.arange(x.shape[1])), training=training)
        return Frames(self.transformer(x, mask, training=training), mask)


class GruEncoder(VietocrEncoder):
    hidden: int

    def setup(self) -> None:
        super().setup()
        self.forward, self.backward = (Gru(self.spec.features, self.hidden, self.spec.dtype) for _ in range(2))

    def __call__(self, images: UInt8[Array, "b h w 3"], widths: Int[Array, " b"], *, training: bool) -> Frames:
        x, mask = self.features(images, widths, training=training)
        x = self.dropout(x, training=training)
        memory, summary = both_ways(self.forward, self.backward, x, mask)
        return Frames(memory, mask, summary=summary)


def _standardise(images: UInt8[Array, "b h w c"], widths: Int[Array, " b"]) -> Float[Array, "b h w c"]:
    """Give each line zero mean and unit contrast, so that faded print looks like fresh print."""
    x = images.astype(jnp.float32) / 255
    inside = length_mask(widths, x.shape[2])[:, None, :, None]
    count = jnp.maximum(widths, 1)[:, None, None, None] * x.shape[1] * x.shape[3]
    centred = jnp.where(inside, x - jnp.where(inside, x, 0).sum((1, 2, 3), keepdims=True) / count, 0)
    return centred * jax.lax.rsqrt(jnp.square(centred).sum((1, 2, 3), keepdims=True) / count + LEAST_DEVIATION**2)
