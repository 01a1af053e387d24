"""The text encoder (a GRU or BERT), and the encoder of the canvas on which the objects so far are drawn."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jtrain.nn.layers.bert import Bert
from jtrain.nn.layers.conv import Conv, patches
from jtrain.nn.layers.recurrent import Gru, bidirectional

_STEM_SIZE = 7


class EncoderOutput(NamedTuple):
    """An encoded sentence."""

    keys: Float[Array, "b s k"]
    """What the decoders attend to: each token's hidden state, concatenated with its embedding."""
    mask: Bool[Array, "b s"]
    summary: Float[Array, "b d"]
    """One vector for the whole sentence, which is the ConvGRU's initial state."""


class TextEncoder(nn.Module):
    """`bert` if there is one, and otherwise an embedding of `words` ids and a bidirectional GRU."""

    dtype: DTypeLike
    bert: Bert | None = None
    words: int = 0
    embedding: int = 0
    hidden: int = 0

    @nn.compact
    def __call__(self, tokens: Int[Array, "b s"], lengths: Int[Array, " b"], training: bool) -> EncoderOutput:
        mask = jnp.arange(tokens.shape[1]) < lengths[:, None]
        if self.bert:
            x, states, summary = self.bert(tokens, mask, training=training)
        else:
            normal = nn.initializers.normal(1)
            x = nn.Embed(self.words, self.embedding, self.dtype, embedding_init=normal, name="words")(tokens)
            forward, backward = (Gru(self.embedding, self.hidden, self.dtype, name=n) for n in ("forward", "backward"))
            states, summary = bidirectional(forward, backward, x, mask)
        return EncoderOutput(jnp.concatenate([states, x], -1) * mask[..., None], mask, summary)


class CanvasEncoder(nn.Module):
    """A 7x7 convolution (the stem), two residual blocks, and a resize to the grid.

    The canvas has one channel for each class, but it is never built. The stem is linear, so its output is the sum
    over the objects of `stem_output`, which convolves a single channel. `__call__` takes that sum.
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

    def stem_output(self, classes: Int[Array, " n"], masks: Bool[Array, "n side side"]) -> Float[Array, "n h h c"]:
        """Convolve each object's mask with the stem's kernel for its class."""
        count, side = len(masks), -(-masks.shape[1] // 2)
        windows = patches(masks[..., None].astype(self.dtype), _STEM_SIZE, _STEM_SIZE, 2)
        kernels = self.stem.reshape(_STEM_SIZE**2, self.classes, -1).swapaxes(0, 1)[classes].astype(self.dtype)
        return (windows.reshape(count, side * side, -1) @ kernels).reshape(count, side, side, -1)

    def __call__(self, stem_sum: Float[Array, "n h h c"]) -> Float[Array, "n cells cells wide"]:
        x = nn.relu(stem_sum)
        x = nn.relu(x + self.convs[1](nn.relu(self.convs[0](x))))
        x = nn.relu(self.shortcut(x) + self.convs[3](nn.relu(self.convs[2](x))))
        if x.shape[1] == self.cells:
            return x
        resize = jnp.asarray(_interpolation(x.shape[1], self.cells), self.dtype)
        return jnp.einsum("yi,nijc,xj->nyxc", resize, x, resize)


def _interpolation(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Return the weights of linear interpolation with aligned corners, which `jax.image.resize` does not offer."""
    return np.maximum(0, 1 - np.abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old)))
