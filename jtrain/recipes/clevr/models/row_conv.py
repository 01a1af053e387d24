"""Convolving each row of a batch with weights of its own, as one batched matrix product."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jtrain.nn.layers.conv import window_slices

FeatureMap = Float[Array, "rows h w c"]
Layer = dict[str, Float[Array, "modules ..."]]
"""`kernel` [taps, c] and `bias` [c], for each module."""


class RowConv(NamedTuple):
    """A convolution with a square kernel of odd size.

    Plainly, the input is copied once for each tap, which takes the fewest kernels. With `by_columns`, it is copied once
    for each column of the kernel, and the product has a part for each row of that. A CPU then moves fewer numbers.
    """

    size: int
    by_columns: bool

    def arrange(self, layer: Layer) -> Layer:
        """Return the stored weights as the other methods take them."""
        if not self.by_columns:
            return layer
        modules, _, outputs = layer["kernel"].shape
        kernels = layer["kernel"].reshape(modules, self.size, -1, outputs).swapaxes(1, 2)
        return layer | {"kernel": kernels.reshape(modules, -1, self.size * outputs)}

    def apply(self, weights: Layer, x: FeatureMap) -> FeatureMap:
        kernels = weights["kernel"].astype(x.dtype)
        bias = weights["bias"].astype(x.dtype)
        if not self.by_columns:
            y = _shifted_copies(x, (self.size, self.size)) @ kernels + bias[:, None]
            return y.reshape(*x.shape[:3], -1)
        parts = _shifted_copies(x, (1, self.size)) @ kernels
        return _add_shifted(parts.reshape(*x.shape[:3], self.size, -1), axis=1) + bias[:, None, None]

    def gradients(self, weights: Layer, x: FeatureMap, grad: FeatureMap) -> tuple[Layer, FeatureMap]:
        """Return the gradients of the weights and the input, given that of the output."""
        if not self.by_columns:
            # The layer's own output is not needed for its gradient, so the compiler drops it.
            return jax.vjp(self.apply, weights, x)[1](grad)
        # The automatic gradient takes up to a third longer.
        parts_grad = _shifted_copies(grad, (self.size, 1), reverse=True)
        copies_grad = jnp.einsum("rpo,rio->rpi", parts_grad, weights["kernel"].astype(x.dtype))
        x_grad = _add_shifted(copies_grad.reshape(*x.shape[:3], self.size, -1), axis=2, reverse=True)
        grads = {"kernel": _shifted_copies(x, (1, self.size)).swapaxes(1, 2) @ parts_grad, "bias": grad.sum((1, 2))}
        return {name: grads[name].astype(weights[name].dtype) for name in weights}, x_grad


def _shifted_copies(x: FeatureMap, window: tuple[int, int], reverse: bool = False) -> Float[Array, "rows h*w taps*c"]:
    copies = window_slices(x, window, 1)
    return jnp.concatenate(copies[::-1] if reverse else copies, -1).reshape(len(x), x.shape[1] * x.shape[2], -1)


def _add_shifted(parts: Float[Array, "rows h w taps c"], axis: int, reverse: bool = False) -> FeatureMap:
    """Add up the parts, each moved along an axis by its tap's distance from the middle one."""
    taps = parts.shape[3]
    padded = jnp.pad(parts, [(taps // 2,) * 2 if index == axis else (0, 0) for index in range(parts.ndim)])
    starts = range(taps)[::-1] if reverse else range(taps)
    moved = [
        lax.slice_in_dim(padded[:, :, :, tap], start, start + parts.shape[axis], axis=axis)
        for tap, start in enumerate(starts)
    ]
    return functools.reduce(jnp.add, moved)
