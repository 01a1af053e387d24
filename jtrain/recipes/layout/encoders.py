"""The encoders of the sentence and of the canvas."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jtrain.nn.bert import Bert
from jtrain.nn.conv import Conv, patches
from jtrain.nn.recurrent import Gru, both_ways

_STEM_SIZE = 7


class Text(NamedTuple):
    keys: Float[Array, "b s k"]
    """Each token's state and its embedding, side by side."""
    mask: Bool[Array, "b s"]
    summary: Float[Array, "b d"]


class GruEncoder(nn.Module):
    words: int
    embedding: int
    hidden: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, tokens: Int[Array, "b s"], mask: Bool[Array, "b s"], *, training: bool) -> Text:
        embed = nn.Embed(self.words, self.embedding, self.dtype, embedding_init=nn.initializers.normal(1), name="words")
        x = embed(tokens)
        forward, backward = (Gru(self.embedding, self.hidden, self.dtype, name=way) for way in ("forward", "backward"))
        states, summary = both_ways(forward, backward, x, mask)
        return Text(jnp.concatenate([states, x], -1) * mask[..., None], mask, summary)


class BertEncoder(nn.Module):
    bert: Bert

    def __call__(self, tokens: Int[Array, "b s"], mask: Bool[Array, "b s"], *, training: bool) -> Text:
        embeddings, states, pooled = self.bert(tokens, mask, training=training)
        return Text(jnp.concatenate([states, embeddings], -1) * mask[..., None], mask, pooled)


class CanvasEncoder(nn.Module):
    """A 7x7 convolution of a canvas with a channel for each class, two residual blocks, and a resize to the grid.

    The first convolution is linear, so it is the sum of what each object's own pixels give under its class's
    kernel. That costs one channel's work a step, and no canvas of all classes is ever made.
    """

    classes: int
    channels: tuple[int, ...]
    cells: int
    dtype: DTypeLike

    def setup(self) -> None:
        narrow, wide = self.channels
        initialise = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        self.stem = self.param("stem", initialise, (_STEM_SIZE, _STEM_SIZE, self.classes, narrow))
        self.convs = [
            Conv(features, use_bias=False, dtype=self.dtype, stride=stride)
            for features, stride in ((narrow, 1), (narrow, 1), (wide, 2), (wide, 1))
        ]
        self.shortcut = Conv(wide, (1, 1), use_bias=False, dtype=self.dtype, stride=2)

    def imprint(self, classes: Int[Array, " n"], strokes: Bool[Array, "n pixels pixels"]) -> Float[Array, "n h h c"]:
        """Return what each object adds to the first convolution's output."""
        count, side = len(strokes), -(-strokes.shape[1] // 2)
        windows = patches(strokes[..., None].astype(self.dtype), _STEM_SIZE, _STEM_SIZE, 2)
        kernels = self.stem.reshape(_STEM_SIZE**2, self.classes, -1).swapaxes(0, 1)[classes].astype(self.dtype)
        return (windows.reshape(count, side * side, -1) @ kernels).reshape(count, side, side, -1)

    def __call__(self, imprints: Float[Array, "n h h c"]) -> Float[Array, "n cells cells wide"]:
        x = nn.relu(imprints)
        x = nn.relu(x + self.convs[1](nn.relu(self.convs[0](x))))
        x = nn.relu(self.shortcut(x) + self.convs[3](nn.relu(self.convs[2](x))))
        if x.shape[1] == self.cells:
            return x
        resize = jnp.asarray(_interpolation(x.shape[1], self.cells), self.dtype)
        return jnp.einsum("yi,nijc,xj->nyxc", resize, x, resize)


def _interpolation(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Linear, with the corners aligned, which `jax.image.resize` does not offer."""
    return np.maximum(0, 1 - np.abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old)))
