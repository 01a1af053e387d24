"""The Text2Scene network (Tan et al., 2019), which builds a layout one object at a time.

At each step, the objects so far are drawn on a canvas, and the encoded canvas updates a ConvGRU. From its state and
the sentence, the what-decoder predicts the next object's class, and the where-decoder its position and size.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jtrain.contract.recipe import Assets
from jtrain.data.vocabulary import RESERVED
from jtrain.errors import InputError
from jtrain.nn.layers.bert import build_bert
from jtrain.nn.layers.remat import remat_if
from jtrain.recipes.layout.config import LayoutConfig, ModelConfig
from jtrain.recipes.layout.data.grid import FIRST_CLASS, PAD, SIZE_BINS, START, Grid
from jtrain.recipes.layout.models.encoders import CanvasEncoder, EncoderOutput, TextEncoder
from jtrain.recipes.layout.models.layers import ConvGru, SpatialAttention, TiledConv, WordAttention

WORD_VECTORS = "params/text/words/embedding"

_POSITION_INIT = nn.initializers.normal(0.5)
_RARE = nn.initializers.constant(-5.0)
"""The first log-odds of an entry of the inventory. A scene has few of them."""


class DecoderState(NamedTuple):
    """What decoding carries from one step to the next."""

    rows: Int[Array, "b m 4"]
    """The objects on the canvas, padded at the front, with the newest last."""
    stem_sum: Float[Array, "b h h c"]
    """The canvas after its encoder's first convolution."""
    rnn_state: Float[Array, "b g g d"]


class WhatOutput(NamedTuple):
    """The class logits, and what the where-decoder needs: the attended words and the ConvGRU's states."""

    logits: Float[Array, "b t classes"]
    context: Float[Array, "b t k"]
    log_attention: Float[Array, "b t s"]
    states: Float[Array, "b t g g d"]


class WhereOutput(NamedTuple):
    """The logits of an object's position and size."""

    cell_logits: Float[Array, "b t cells"]
    cell_outputs: Float[Array, "b t cells f"]
    """For each cell: the scale logits and then the ratio logits or, with the box head, the four logits of a box."""
    log_attention: Float[Array, "b t s"]

    def size_logits(self, cell: Int[Array, "b t"]) -> list[Float[Array, "b t bins"]]:
        """Return the scale logits and the ratio logits at the given cell."""
        return jnp.split(jnp.take_along_axis(self.cell_outputs, cell[..., None, None], 2)[:, :, 0], 2, -1)

    def boxes(self, grid: Grid) -> Float[Array, "b t 4"]:
        """Return the box head's prediction: the weighted mean of a box from each cell, offset by the cell's centre."""
        offsets = jnp.pad(jax.scipy.special.logit(jnp.asarray(grid.centres).clip(0.02, 0.98)), ((0, 0), (0, 2)))
        proposals = nn.sigmoid(self.cell_outputs + offsets)
        # These are the coordinates that a user gets, so an accelerator must not round them.
        return jnp.einsum("btc,btcf->btf", nn.softmax(self.cell_logits), proposals, precision="highest")


class WhatDecoder(nn.Module):
    """Predicts the next object's class. `history` encodes the classes of the objects so far."""

    classes: int
    config: ModelConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, states: Float[Array, "b t g g d"], history: Float[Array, "b t h"], text: EncoderOutput
    ) -> WhatOutput:
        width = self.config.decoder_hidden
        weighted = SpatialAttention(width // 2, self.dtype, name="cells")(_join_steps(states))
        query = jnp.concatenate([weighted.sum((1, 2)).reshape(*states.shape[:2], -1), history], -1)
        context, log_attention = WordAttention(self.config.additions, self.dtype, name="words")(query, text)
        hidden = nn.relu(nn.Dense(width, dtype=self.dtype, name="hidden")(jnp.concatenate([query, context], -1)))
        logits = nn.Dense(self.classes, dtype=self.dtype, name="output")(hidden)
        return WhatOutput(logits.astype(jnp.float32), context, log_attention, states)


class WhereDecoder(nn.Module):
    """Predicts the position and size of an object whose class is given."""

    classes: int
    config: ModelConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, what: WhatOutput, classes: Int[Array, "b t"], text: EncoderOutput) -> WhereOutput:
        one_hot, width = nn.one_hot(classes, self.classes, dtype=self.dtype), self.config.decoder_hidden
        # The class decides which words to attend to, and an unscaled context would outweigh it.
        scale = what.context.shape[-1] ** 0.5 if self.config.additions else 1
        query = jnp.concatenate([one_hot, what.context / scale], -1)
        context, log_attention = WordAttention(self.config.additions, self.dtype, name="words")(query, text)
        x = SpatialAttention(width // 2, self.dtype, name="cells")(_join_steps(what.states), _join_steps(context))
        x = TiledConv(width, self.dtype, name="convs_0")(x, _join_steps(jnp.concatenate([one_hot, context], -1)))
        if self.config.additions:
            x += self.param("position_map", _POSITION_INIT, x.shape[1:]).astype(self.dtype)
        outputs = 4 if self.config.head == "box" else 2 * SIZE_BINS
        for index, features in enumerate((width // 2, width // 2, 1 + outputs), 1):
            x = TiledConv(features, self.dtype, name=f"convs_{index}")(nn.relu(x))
        x = x.reshape(*classes.shape, -1, x.shape[-1]).astype(jnp.float32)
        return WhereOutput(x[..., 0], x[..., 1:], log_attention)


class LayoutModel(nn.Module):
    """The whole network. Training calls `encode` and then `teacher_force`; `decoding.decode` takes single steps.

    `classes` counts the reserved ids too. A parameter with a class axis must be listed in `warm_start.py`.
    """

    text: TextEncoder
    classes: int
    config: ModelConfig
    dtype: DTypeLike
    remat: bool

    @property
    def grid(self) -> Grid:
        return Grid(self.config.grid, self.config.canvas)

    def setup(self) -> None:
        config, hidden = self.config, self.config.decoder_hidden
        self.start = nn.Dense(hidden, dtype=self.dtype)
        self.canvas = remat_if(self.remat, CanvasEncoder)(self.classes, config.channels, config.grid, self.dtype)
        if config.additions:
            shape = config.grid, config.grid, config.channels[1]
            self.position_map = self.param("position_map", _POSITION_INIT, shape)
        self.rnn = remat_if(self.remat, ConvGru)(hidden, self.dtype)
        self.what = WhatDecoder(self.classes, config, self.dtype)
        self.where = remat_if(self.remat, WhereDecoder)(self.classes, config, self.dtype)
        if config.inventory:
            entries = self.classes, config.inventory
            self.inventory = nn.DenseGeneral(entries, kernel_init=nn.initializers.zeros, bias_init=_RARE)

    def predict_inventory(self, text: EncoderOutput) -> Float[Array, "b classes counts"]:
        """Return the log-odds that the scene has more than 0, 1, ... objects of each class."""
        return self.inventory(text.keys.sum(1, jnp.float32) / jnp.maximum(text.mask.sum(1, keepdims=True), 1))

    def encode(self, tokens: Int[Array, "b s"], lengths: Int[Array, " b"], training: bool = False) -> EncoderOutput:
        """Encode the sentences. A summary of another width than the ConvGRU's is projected to that width."""
        text = self.text(tokens, lengths, training)
        fits = text.summary.shape[1] == self.config.decoder_hidden
        return text if fits else text._replace(summary=self.start(text.summary))

    @nn.nowrap
    def initial_state(self, text: EncoderOutput, steps: int) -> DecoderState:
        """Return the state for an empty canvas, with room for `steps` objects."""
        (batch, hidden), side, cells = text.summary.shape, -(-self.config.canvas // 2), self.config.grid
        rnn_state = jnp.broadcast_to(text.summary[:, None, None], (batch, cells, cells, hidden))
        stem_sum = jnp.zeros((batch, side, side, self.config.channels[0]), self.dtype)
        return DecoderState(jnp.full((batch, steps, 4), PAD, jnp.int32), stem_sum, rnn_state)

    def predict_what(
        self, text: EncoderOutput, previous: Int[Array, "b t 4"], state: DecoderState
    ) -> tuple[WhatOutput, DecoderState]:
        """Predict the class for one or more steps. Each step first draws its row of `previous` on the canvas."""
        batch, steps, _ = previous.shape
        rows = jnp.concatenate([state.rows, previous], 1)
        masks = self.grid.new_pixels(previous, rows[:, :-1])
        added = self.canvas.stem_output(previous[..., 0].ravel(), _join_steps(masks))
        # A running sum, which must equal the one that decoding adds up step by step.
        sums = jnp.matmul(jnp.tri(steps, dtype=self.dtype), added.reshape(batch, steps, -1), precision="highest")
        stem_sums = state.stem_sum[:, None] + sums.reshape(batch, steps, *added.shape[1:])
        x = self.canvas(_join_steps(stem_sums))
        if self.config.additions:
            x += self.position_map.astype(self.dtype)
        states = self.rnn(x.reshape(batch, steps, *x.shape[1:]), state.rnn_state)
        history = nn.one_hot(rows[..., 0], self.classes, dtype=self.dtype)
        if self.config.additions:
            history = jnp.concatenate([history, history[..., FIRST_CLASS:].cumsum(1)], -1)
        what = self.what(states, history[:, -steps:], text)
        return what, DecoderState(rows[:, steps:], stem_sums[:, -1], states[:, -1])

    def teacher_force(
        self, text: EncoderOutput, history: Int[Array, "b t 4"], classes: Int[Array, "b t"]
    ) -> tuple[WhatOutput, WhereOutput]:
        """Run all steps at once. Step t sees `history[:, :t]`, and predicts where `classes[:, t]` goes."""
        previous = jnp.concatenate([start_row(len(history)), history[:, :-1]], 1)
        what, _ = self.predict_what(text, previous, self.initial_state(text, 0))
        return what, self.where(what, classes, text)

    def __call__(
        self, tokens: Int[Array, "b s"], lengths: Int[Array, " b"], rows: Int[Array, "b t 4"]
    ) -> tuple[WhatOutput, WhereOutput]:
        text = self.encode(tokens, lengths)
        if self.config.inventory:
            self.predict_inventory(text)  # This is for `init` to create its parameters.
        return self.teacher_force(text, rows, rows[..., 0])


def start_row(batch: int) -> Int[Array, "batch 1 4"]:
    """Return the row that precedes the first object. It draws nothing on the canvas."""
    return jnp.tile(jnp.array([START, 0, 0, 0], jnp.int32), (batch, 1, 1))


def build_model(settings: LayoutConfig, assets: Assets) -> LayoutModel:
    """Build the network, with the numbers of classes and words that `assets` give."""
    config, dtype, remat = settings.model, jnp.dtype(settings.precision), settings.remat
    if config.bert:
        if settings.data.max_tokens > (limit := assets["bert"]["max_position_embeddings"]):
            raise InputError(f"{config.bert} reads at most {limit} tokens. Lower data.max_tokens.")
        text = TextEncoder(dtype, build_bert(assets["bert"], config.bert_dropout, dtype, remat))
    else:
        words, embedding = RESERVED + len(assets["vocabulary"]), assets["vector_size"] or config.embedding
        text = TextEncoder(dtype, None, words, embedding, config.encoder_hidden)
    return LayoutModel(text, FIRST_CLASS + len(assets["categories"]), config, dtype, remat)


def _join_steps(x: Float[Array, "b t *rest"]) -> Float[Array, "b*t *rest"]:
    return x.reshape(-1, *x.shape[2:])
