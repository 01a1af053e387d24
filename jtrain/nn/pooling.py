"""Pools whose gradients are far cheaper on a CPU than `reduce_window`'s.

Of equal values the first takes the gradient, as in PyTorch. It is never found by `x == maximum`, as `jnp.max`'s is: XLA
may compute `x` twice, with other rounding, and then nothing is equal and the gradient is NaN.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jtrain.nn.conv import every

Maps = Float[Array, "b h w c"]


def pool(x: Maps, window: Sequence[int], kind: Literal["mean", "max"]) -> Float[Array, "b rows columns c"]:
    """Pool without overlap, dropping any remainder."""
    batch, height, width, channels = x.shape
    down, across = window
    rows, columns = height // down, width // across
    windows = x[:, : rows * down, : columns * across].reshape(batch, rows, down, columns, across, channels)
    return windows.mean((2, 4)) if kind == "mean" else _largest(windows, down, across)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _largest(windows: Float[Array, "b h down w across c"], down: int, across: int) -> Maps:
    return windows.max((2, 4))


def _largest_and_winners(
    windows: Float[Array, "b h down w across c"], down: int, across: int
) -> tuple[Maps, Int[Array, "b h w c"]]:
    return _contest([windows[:, :, i, :, j] for i in range(down) for j in range(across)])


def _hand_back(
    down: int, across: int, winners: Int[Array, "b h w c"], cotangent: Maps
) -> tuple[Float[Array, "b h down w across c"]]:
    numbers, spread = np.arange(down * across, dtype=winners.dtype), np.s_[:, :, None, :, None]
    return (jnp.where(winners[spread] == numbers.reshape(down, 1, across, 1), cotangent[spread], 0),)


_largest.defvjp(_largest_and_winners, _hand_back)


def _contest(places: Sequence[Maps]) -> tuple[Maps, Int[Array, "b h w c"]]:
    """Return the largest values, and the number of the first place that has each."""
    best, winners = places[0], jnp.zeros(places[0].shape, np.min_scalar_type(-len(places)))
    for number, place in enumerate(places[1:], 1):
        best, winners = jnp.maximum(best, place), jnp.where(place > best, number, winners)
    return best, winners


@jax.custom_vjp
def stem_pool(x: Maps) -> Float[Array, "b rows columns c"]:
    """Take the maximum over 3x3 at stride 2, of values that are not negative."""
    return functools.reduce(jnp.maximum, _stem_places(x))


def _stem_places(x: Maps) -> list[Float[Array, "b rows columns c"]]:
    _, height, width, _ = x.shape
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return [every(padded[:, i : i + height, j : j + width], 2) for i in range(3) for j in range(3)]


def _stem_pool_and_winners(x: Maps) -> tuple[Maps, tuple[Int[Array, "b rows columns c"], Float[Array, "h w 0"]]]:
    y, winners = _contest(_stem_places(x))
    return y, (winners, jnp.zeros((*x.shape[1:3], 0)))


def _hand_back_to_stem(
    noted: tuple[Int[Array, "b rows columns c"], Float[Array, "h w 0"]], cotangent: Maps
) -> tuple[Maps]:
    (batch, rows, columns, channels), (height, width, _) = cotangent.shape, noted[1].shape
    winners, cotangent = (jnp.pad(a, ((0, 0), (0, 1), (0, 1), (0, 0))) for a in (noted[0], cotangent))
    # An even and an odd row are places 1 and 2 of their own window. The odd one is also place 0 of the next.
    places, total = np.array([[1, 2], [-9, 0]], np.int8), jnp.zeros((), cotangent.dtype)
    for down, across in itertools.product((0, 1), repeat=2):
        window = np.s_[:, down : down + rows, None, across : across + columns, None]
        numbers = 3 * places[down, :, None, None, None] + places[across, :, None]
        total += jnp.where(winners[window] == numbers, cotangent[window], 0)
    return (total.reshape(batch, 2 * rows, 2 * columns, channels)[:, :height, :width],)


stem_pool.defvjp(_stem_pool_and_winners, _hand_back_to_stem)
