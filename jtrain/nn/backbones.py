"""ImageNet backbones. Layers have torchvision's names, dots included, so weights and layer lists carry over."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from jtrain.nn.conv import Conv
from jtrain.nn.norm import BatchNorm, Moments
from jtrain.nn.pooling import pool, stem_pool
from jtrain.nn.remat import remat_if

RESNET_BLOCKS = {
    "resnet10": (1, 1, 1, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
}
_BOTTLENECKED = ("resnet50", "resnet101")
_DENSENET_121_LAYERS = (6, 12, 24, 16)
NAMES = (*RESNET_BLOCKS, "densenet121")

Maps = Float[Array, "b h w c"]


class Backbone(nn.Module):
    """Takes normalised images to feature maps of 1/32 their size. `real` marks the rows that are not padding."""

    width: int = 64
    """The stem's channels, to which all others are in proportion."""
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    @nn.nowrap
    def conv(self, x: Maps, name: str, features: int, size: int, stride: int = 1) -> Maps:
        return Conv(features, (size, size), use_bias=False, dtype=self.dtype, stride=stride, name=name)(x)

    @nn.nowrap
    def norm(self, x: Maps, name: str, real: Bool[Array, " b"], training: bool, moments: Moments | None = None) -> Maps:
        return BatchNorm(name=name)(x, real[:, None, None], training=training, moments=moments)


class Resnet(Backbone):
    kind: str = "resnet18"
    stages: int = 4
    """Each one fewer doubles the size of the maps."""

    @nn.compact
    def __call__(self, x: Maps, real: Bool[Array, " b"], *, training: bool) -> Maps:
        def block(net: Resnet, x: Maps, name: str, width: int, stride: int) -> Maps:
            layers = [(width, 3, stride), (width, 3, 1)]
            if net.kind in _BOTTLENECKED:
                layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            branch = x
            for number, layer in enumerate(layers, 1):
                branch = net.conv(nn.relu(branch) if number > 1 else branch, f"{name}.conv{number}", *layer)
                branch = net.norm(branch, f"{name}.bn{number}", real, training)
            if stride > 1 or branch.shape[-1] != x.shape[-1]:
                x = net.conv(x, f"{name}.downsample.0", branch.shape[-1], 1, stride)
                x = net.norm(x, f"{name}.downsample.1", real, training)
            return nn.relu(x + branch)

        x = stem_pool(nn.relu(self.norm(self.conv(x, "conv1", self.width, 7, 2), "bn1", real, training)))
        apply = remat_if(self.remat, block, static=(2, 3, 4))
        for stage, blocks in enumerate(RESNET_BLOCKS[self.kind][: self.stages]):
            for index in range(blocks):
                x = apply(self, x, f"layer{stage + 1}.{index}", self.width << stage, 2 if stage and not index else 1)
        return x


class Densenet121(Backbone):
    @nn.compact
    def __call__(self, x: Maps, real: Bool[Array, " b"], *, training: bool) -> Maps:
        def activate(net: Densenet121, x: Maps, name: str, moments: Moments | None = None) -> Maps:
            return nn.relu(net.norm(x, name, real, training, moments))

        def layer(net: Densenet121, x: Maps, moments: Moments, name: str) -> Maps:
            x = net.conv(activate(net, x, f"{name}.norm1", moments), f"{name}.conv1", 2 * net.width, 1)
            return net.conv(activate(net, x, f"{name}.norm2"), f"{name}.conv2", net.width // 2, 3)

        mask, apply = real[:, None, None], remat_if(self.remat, layer, static=(3,))
        x = stem_pool(activate(self, self.conv(x, "features.conv0", self.width, 7, 2), "features.norm0"))
        for block, layers in enumerate(_DENSENET_121_LAYERS, 1):
            # Every later layer of a block normalises the same channels, so their statistics are taken once.
            moments = Moments.of(x, mask)
            for number in range(1, layers + 1):
                new = apply(self, x, moments, f"features.denseblock{block}.denselayer{number}")
                x, moments = jnp.concatenate([x, new], axis=-1), moments.join(Moments.of(new, mask))
            if block < len(_DENSENET_121_LAYERS):
                # The original pools after the 1x1 convolution. Both are linear, and this is a quarter of the work.
                x = pool(activate(self, x, f"features.transition{block}.norm", moments), (2, 2), "mean")
                x = self.conv(x, f"features.transition{block}.conv", x.shape[-1] // 2, 1)
        return activate(self, x, "features.norm5", moments)


def build_backbone(name: str, width: int, dtype: DTypeLike, remat: bool) -> Backbone:
    return Densenet121(width, dtype, remat) if name == "densenet121" else Resnet(width, dtype, remat, name)
