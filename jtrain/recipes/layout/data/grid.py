"""Quantises boxes into bins, and draws quantised boxes on the canvas.

A box is four numbers on the unit square, with y pointing down: centre x, centre y, width and height.
A row is what the model predicts for one object, as four integers: class, grid cell, scale bin and ratio bin.
"""

from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

PAD, START, END = range(3)
FIRST_CLASS = 3
SIZE_BINS = 17
EPSILON = 1e-10

_MARGIN = 0.001
_RATIOS = np.concatenate([1 / np.arange(9, 1, -1), np.arange(1, 10)])

Numbers = TypeVar("Numbers", np.ndarray, Array)


class Grid(NamedTuple):
    """A square grid of possible box centres, `cells` on a side, over a canvas that is `pixels` on a side."""

    cells: int
    pixels: int

    def quantise(self, boxes: Float[Numbers, "*n 4"]) -> Int[Numbers, "*n 3"]:
        """Return each box's cell, scale bin and ratio bin, for a NumPy or a JAX array."""
        x, y, width, height = (boxes[..., part] for part in range(4))
        cell = _bin(y, self.cells) * self.cells + _bin(x, self.cells)
        scale = _bin((width * height + EPSILON) ** 0.5, SIZE_BINS)
        ratio = abs((width / (height + EPSILON))[..., None] - _RATIOS).argmin(-1)
        return boxes.__array_namespace__().stack([cell, scale, ratio], axis=-1).astype(np.int32)

    def boxes(self, bins: Int[Numbers, "*n 3"]) -> Float[Numbers, "*n 4"]:
        """Return the box that each cell, scale bin and ratio bin stand for. This is the inverse of `quantise`."""
        xp = bins.__array_namespace__()
        centres, sizes = xp.asarray(self.centres), xp.asarray(_sizes())
        return xp.concat([centres[bins[..., 0]], sizes[bins[..., 1], bins[..., 2]]], axis=-1)

    @property
    def centres(self) -> Float[np.ndarray, "cells 2"]:
        return np.stack(np.meshgrid(*[_bin_centres(self.cells)] * 2), -1).reshape(-1, 2)

    def masks(self, rows: Int[Array, "*n 4"]) -> Bool[Array, "*n pixels pixels"]:
        """Return the pixels that each object covers. A reserved class covers none."""
        classes, cell, scale, ratio = jnp.moveaxis(rows, -1, 0)
        pixels, spans = jnp.arange(self.pixels), jnp.asarray(self._spans())

        def span(position: Int[Array, "*n"], axis: int) -> Bool[Array, "*n pixels"]:
            ends = spans[position, scale, ratio, axis]
            return (ends[..., :1] <= pixels) & (pixels <= ends[..., 1:]) & (classes >= FIRST_CLASS)[..., None]

        return span(cell // self.cells, 1)[..., None] & span(cell % self.cells, 0)[..., None, :]

    def new_pixels(self, rows: Int[Array, "b n 4"], before: Int[Array, "b m 4"]) -> Bool[Array, "b n pixels pixels"]:
        """Return the pixels of each object that no earlier object of the same class covers.

        `before` holds the earlier rows of the sequence, up to the one that precedes the last of `rows`.
        """
        count, known = rows.shape[1], before.shape[1]
        is_earlier = jnp.arange(known) <= jnp.arange(known - count, known)[:, None]
        hides = is_earlier & (rows[:, :, None, 0] == before[:, None, :, 0])
        covered = jnp.einsum("bnm,bmyx->bnyx", hides.astype(jnp.float32), self.masks(before).astype(jnp.float32))
        return self.masks(rows) & (covered == 0)

    def _spans(self) -> Int[np.ndarray, "cells scales ratios axes 2"]:
        """Return the first and last pixel of every possible box.

        The table is computed in float64, because in float32 some edges would round to the next pixel.
        """
        centres, halves = _bin_centres(self.cells)[:, None, None, None] * self.pixels, _sizes() * self.pixels / 2
        ends = np.maximum(centres - halves + 1, 0), np.minimum(centres + halves, self.pixels - 1)
        return np.stack(ends, -1).astype(np.int16)


def _bin_centres(count: int) -> Float[np.ndarray, " count"]:
    return _MARGIN + np.arange(count) * ((1 - 2 * _MARGIN) / (count - 1))


def _bin(values: Float[Numbers, "*n"], count: int) -> Int[Numbers, "*n"]:
    return ((values - _MARGIN) / ((1 - 2 * _MARGIN) / (count - 1)) + 0.5).astype(np.int32).clip(0, count - 1)


def _sizes() -> Float[np.ndarray, "scales ratios 2"]:
    """Return the width and height for each scale bin and ratio bin."""
    areas = _bin_centres(SIZE_BINS)[:, None] ** 2
    widths = np.sqrt(areas * _RATIOS + EPSILON)
    return np.stack([widths, areas / (widths + EPSILON)], -1).clip(0, 1)
