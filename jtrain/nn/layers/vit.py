"""The vision transformer, without its classifier. The layers have timm's names, dots included."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jtrain.nn.layers.backbones import Maps, NormedBackbone
from jtrain.nn.layers.remat import remat_if

Tokens = Float[Array, "b tokens d"]

_SMALL_NORMAL = nn.initializers.truncated_normal(0.02)


class Vit(NormedBackbone):
    """A vision transformer (Dosovitskiy et al., 2021). It maps normalised images to the class token's features.

    An image may have any size: the position embedding is resampled to its patches, and a last part of a patch is left
    out. `mask` is unused, since no layer spans examples.

    >>> net, images = jtrain.nn.Vit(width=64, depth=1, heads=1), np.ones((1, 32, 48, 3))
    >>> features, variables = jax.eval_shape(lambda key: net.init_with_output(key, images), jax.random.key(0))
    >>> features.shape
    (1, 64)
    """

    depth: int = 12
    heads: int = 1
    patch: int = 16
    grid: int = 14
    """The patches along each side of the stored position embedding."""
    feedforward: int | None = None
    """By default, four times the width."""
    layer_scale: bool = False
    """Whether each branch's output is scaled by a trained vector, as in DINOv2."""
    antialias: bool = True
    """True resamples the position embedding as timm does, and False as transformers does."""

    @nn.compact
    def __call__(
        self, images: Maps, mask: Bool[Array, " b"] | None = None, *, training: bool = False
    ) -> Float[Array, "b d"]:
        def block(net: Vit, x: Tokens, index: int) -> Tokens:
            name, share = f"blocks.{index}", index / max(net.depth - 1, 1)
            # Only the class token's output is used, so the last block computes no other.
            outputs = 1 if index + 1 == net.depth else x.shape[1]
            branch = net.attend(net.layer_norm(x, f"{name}.norm1"), f"{name}.attn", outputs)
            x = x[:, :outputs] + net.drop(net.scale(branch, f"{name}.ls1"), f"{name}.drop1", share, training)
            branch = net.mlp(net.layer_norm(x, f"{name}.norm2"), f"{name}.mlp", net.feedforward or 4 * net.width)
            return x + net.drop(net.scale(branch, f"{name}.ls2"), f"{name}.drop2", share, training)

        x = self.embed(images)
        apply = remat_if(self.remat, block, static=(2,))
        for index in range(self.depth):
            x = apply(self, x, index)
        return self.layer_norm(x[:, 0], "norm")

    @nn.nowrap
    def embed(self, images: Maps) -> Tokens:
        """Return the class token and the patches' tokens. They are float32 at any precision, since each block adds."""
        patches = self.project_patches(images, "patch_embed.proj", self.width, self.patch)
        batch, rows, columns, width = patches.shape
        positions = self.param("pos_embed", _SMALL_NORMAL, (1, 1 + self.grid**2, width))
        first = self.param("cls_token", nn.initializers.normal(1e-6), (1, 1, width)) + positions[:, :1]
        patches += _resample(positions[0, 1:].reshape(self.grid, self.grid, width), rows, columns, self.antialias)
        return jnp.concatenate([jnp.broadcast_to(first, (batch, 1, width)), patches.reshape(batch, -1, width)], 1)

    @nn.nowrap
    def attend(self, x: Tokens, name: str, outputs: int) -> Tokens:
        """Return the attention's output for the first `outputs` tokens."""
        parts = jnp.split(self.dense(x, f"{name}.qkv", 3 * self.width), 3, -1)
        queries, keys, values = (part.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2) for part in parts)
        scores = jnp.einsum("bhtd,bhsd->bhts", queries[:, :, :outputs] * queries.shape[-1] ** -0.5, keys)
        weights = jax.nn.softmax(scores.astype(jnp.float32)).astype(values.dtype)
        context = (weights @ values).swapaxes(1, 2)
        return self.dense(context.reshape(len(x), outputs, self.width), f"{name}.proj", self.width)

    @nn.nowrap
    def scale(self, x: Tokens, name: str) -> Tokens:
        if not self.layer_scale:
            return x
        return x * self.param(f"{name}.gamma", nn.initializers.constant(1e-5), (self.width,))


def _resample(grid: Float[Array, "g g d"], rows: int, columns: int, antialias: bool) -> Float[Array, "rows columns d"]:
    if grid.shape[:2] == (rows, columns):
        return grid
    if antialias:
        return jax.image.resize(grid, (rows, columns, grid.shape[2]), "cubic", precision="highest")
    down, across = (_torch_cubic(len(grid), size) for size in (rows, columns))
    return jnp.einsum("yi,ijd,xj->yxd", down, grid, across, precision="highest")


def _torch_cubic(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Return the weights of PyTorch's bicubic resampling. Unlike JAX's, its kernel has a = -0.75, and edges repeat."""
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x = np.abs(taps - centres)
    weights = np.where(x <= 1, (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
