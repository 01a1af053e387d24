"""The image classifier."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jtrain.nn.layers.backbones import Backbone


class Classifier(nn.Module):
    """A convolutional backbone, global average pooling and a linear head, initialised as in PyTorch."""

    backbone: Backbone
    outputs: int

    def setup(self) -> None:
        self.head = nn.Dense(self.outputs, kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"))

    def __call__(
        self, images: Float[Array, "b h w 3"], mask: Bool[Array, " b"], *, training: bool
    ) -> tuple[Float[Array, "b outputs"], Float[Array, "b rows columns outputs"]]:
        """Return the logits, and the class activation maps whose spatial means they are.

        `mask` is false on padded rows, which BatchNorm leaves out of its statistics.
        """
        maps = self.backbone(images, mask, training=training).astype(jnp.float32)
        return self.head(maps.mean((1, 2))), self.head(maps)
