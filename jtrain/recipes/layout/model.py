"""Text2Scene (Tan et al., 2019): at each step, what to add to the canvas, and then where."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from jtrain.core.recipe import Assets
from jtrain.data.vocabulary import RESERVED
from jtrain.nn.bert import build_bert
from jtrain.nn.remat import remat_if
from jtrain.recipes.layout.encoders import BertEncoder, CanvasEncoder, GruEncoder, Text
from jtrain.recipes.layout.grid import FIRST_CLASS, PAD, SIZE_BINS, START, Grid
from jtrain.recipes.layout.layers import CellAttention, ConvGru, TiledConv, WordAttention

WORD_VECTORS = "params/text/words/embedding"

_POSITIONS = nn.initializers.normal(0.5)


class Memory(NamedTuple):
    """All that the steps so far have left."""

    shown: Int[Array, "b m 4"]
    """The rows that are on the canvas, with the newest last, after padding."""
    imprints: Float[Array, "b h h c"]
    state: Float[Array, "b g g d"]


class What(NamedTuple):
    logits: Float[Array, "b t classes"]
    context: Float[Array, "b t k"]
    log_attention: Float[Array, "b t s"]
    states: Float[Array, "b t g g d"]


class Where(NamedTuple):
    cell_logits: Float[Array, "b t cells"]
    details: Float[Array, "b t cells f"]
    """For each cell, the logits of the scales and then the ratios; or, from the box head, of a box there."""
    log_attention: Float[Array, "b t s"]

    def size_logits(self, cell: Int[Array, "b t"]) -> list[Float[Array, "b t bins"]]:
        """Return those of the scales and of the ratios, at one cell."""
        return jnp.split(jnp.take_along_axis(self.details, cell[..., None, None], 2)[:, :, 0], 2, -1)

    def boxes(self, grid: Grid) -> Float[Array, "b t 4"]:
        """Each cell proposes a box, at first around its own centre, and the box head takes their weighted mean."""
        offsets = jnp.pad(jax.scipy.special.logit(jnp.asarray(grid.centres).clip(0.02, 0.98)), ((0, 0), (0, 2)))
        return jnp.einsum("btc,btcf->btf", jax.nn.softmax(self.cell_logits), jax.nn.sigmoid(self.details + offsets))


class WhatDecoder(nn.Module):
    hidden: int
    classes: int
    additions: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, states: Float[Array, "b t g g d"], history: Float[Array, "b t h"], text: Text) -> What:
        weighted = CellAttention(self.hidden // 2, self.dtype, name="cells")(_join_steps(states))
        query = jnp.concatenate([weighted.sum((1, 2)).reshape(*states.shape[:2], -1), history], -1)
        context, log_attention = WordAttention(self.additions, self.dtype, name="words")(query, text)
        hidden = nn.relu(nn.Dense(self.hidden, dtype=self.dtype, name="hidden")(jnp.concatenate([query, context], -1)))
        logits = nn.Dense(self.classes, dtype=self.dtype, name="output")(hidden)
        return What(logits.astype(jnp.float32), context, log_attention, states)


class WhereDecoder(nn.Module):
    hidden: int
    classes: int
    details: int
    additions: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, what: What, classes: Int[Array, "b t"], text: Text) -> Where:
        kind, half = jax.nn.one_hot(classes, self.classes, dtype=self.dtype), self.hidden // 2
        # Unscaled, the context would drown the class, which is what says whose words to read.
        query = jnp.concatenate([kind, what.context / (what.context.shape[-1] ** 0.5 if self.additions else 1)], -1)
        context, log_attention = WordAttention(self.additions, self.dtype, name="words")(query, text)
        x = CellAttention(half, self.dtype, name="cells")(_join_steps(what.states), _join_steps(context))
        x = TiledConv(self.hidden, self.dtype, name="convs_0")(x, _join_steps(jnp.concatenate([kind, context], -1)))
        if self.additions:
            x += self.param("position_map", _POSITIONS, x.shape[1:]).astype(self.dtype)
        for index, features in enumerate((half, half, 1 + self.details), 1):
            x = TiledConv(features, self.dtype, name=f"convs_{index}")(nn.relu(x))
        x = x.reshape(*classes.shape, -1, x.shape[-1]).astype(jnp.float32)
        return Where(x[..., 0], x[..., 1:], log_attention)


class LayoutModel(nn.Module):
    text: GruEncoder | BertEncoder
    classes: int
    grid: Grid
    channels: tuple[int, ...]
    hidden: int
    has_box_head: bool
    additions: bool
    """Three things that the original lacks, and a small model needs: learnt maps that tell the cells apart, a count
    of each class so far, and scaled attention."""
    dtype: DTypeLike
    remat: bool

    def setup(self) -> None:
        cells = self.grid.cells
        self.start = nn.Dense(self.hidden, dtype=self.dtype)
        self.canvas = CanvasEncoder(self.classes, self.channels, cells, self.dtype)
        if self.additions:
            self.position_map = self.param("position_map", _POSITIONS, (cells, cells, self.channels[1]))
        self.rnn = ConvGru(self.hidden, self.dtype)
        self.what = WhatDecoder(self.hidden, self.classes, self.additions, self.dtype)
        details = 4 if self.has_box_head else 2 * SIZE_BINS
        self.where = WhereDecoder(self.hidden, self.classes, details, self.additions, self.dtype)

    def read(self, tokens: Int[Array, "b s"], lengths: Int[Array, " b"], training: bool = False) -> Text:
        text = self.text(tokens, jnp.arange(tokens.shape[1]) < lengths[:, None], training=training)
        return text if text.summary.shape[1] == self.hidden else text._replace(summary=self.start(text.summary))

    def begin(self, text: Text, steps: int) -> Memory:
        rows, side, cells = len(text.summary), -(-self.grid.pixels // 2), self.grid.cells
        state = jnp.broadcast_to(text.summary[:, None, None], (rows, cells, cells, self.hidden))
        imprints = jnp.zeros((rows, side, side, self.channels[0]), self.dtype)
        return Memory(jnp.full((rows, steps, 4), PAD, jnp.int32), imprints, state)

    def choose(self, text: Text, previous: Int[Array, "b t 4"], memory: Memory) -> tuple[What, Memory]:
        """Take any number of steps. Each first paints the row before it, which at the start has the class START."""
        rows, steps, _ = previous.shape
        shown = jnp.concatenate([memory.shown, previous], 1)
        strokes = self.grid.strokes(previous, shown[:, :-1])
        added = self.canvas.imprint(previous[..., 0].ravel(), _join_steps(strokes))
        sums = jnp.tri(steps, dtype=self.dtype) @ added.reshape(rows, steps, -1)
        imprints = memory.imprints[:, None] + sums.reshape(rows, steps, *added.shape[1:])
        x = remat_if(self.remat, CanvasEncoder.__call__)(self.canvas, _join_steps(imprints))
        if self.additions:
            x += self.position_map.astype(self.dtype)
        states = remat_if(self.remat, ConvGru.__call__)(self.rnn, x.reshape(rows, steps, *x.shape[1:]), memory.state)
        kinds = jax.nn.one_hot(shown[..., 0], self.classes, dtype=self.dtype)
        counts = [kinds[..., FIRST_CLASS:].cumsum(1)] if self.additions else []
        what = self.what(states, jnp.concatenate([kinds, *counts], -1)[:, -steps:], text)
        return what, Memory(shown[:, steps:], imprints[:, -1], states[:, -1])

    def place(self, text: Text, what: What, classes: Int[Array, "b t"]) -> Where:
        return remat_if(self.remat, WhereDecoder.__call__)(self.where, what, classes, text)

    def follow(self, text: Text, history: Int[Array, "b t 4"], classes: Int[Array, "b t"]) -> tuple[What, Where]:
        """Take all steps at once. Each sees the rows of `history` before its own, and places its one of `classes`."""
        previous = jnp.concatenate([first_row(len(history)), history[:, :-1]], 1)
        what, _ = self.choose(text, previous, self.begin(text, 0))
        return what, self.place(text, what, classes)

    def __call__(
        self, tokens: Int[Array, "b s"], lengths: Int[Array, " b"], rows: Int[Array, "b t 4"]
    ) -> tuple[What, Where]:
        return self.follow(self.read(tokens, lengths), rows, rows[..., 0])


def first_row(rows: int) -> Int[Array, "rows 1 4"]:
    return jnp.tile(jnp.array([START, 0, 0, 0], jnp.int32), (rows, 1, 1))


def build_model(config: ConfigDict, assets: Assets) -> LayoutModel:
    model, dtype = config.model, jnp.dtype(config.precision)
    text: GruEncoder | BertEncoder
    if model.bert:
        text = BertEncoder(build_bert(assets["bert"], model.bert_dropout, dtype, config.remat))
    else:
        embedding = assets["vector_size"] or model.embedding
        text = GruEncoder(RESERVED + len(assets["vocabulary"]), embedding, model.encoder_hidden, dtype)
    sizes = (
        FIRST_CLASS + len(assets["categories"]),
        Grid(model.grid, model.canvas),
        tuple(model.channels),
        model.decoder_hidden,
    )
    return LayoutModel(text, *sizes, model.head == "box", model.additions, dtype, config.remat)


def _join_steps(x: Float[Array, "b t *rest"]) -> Float[Array, "b*t *rest"]:
    return x.reshape(-1, *x.shape[2:])
