"""The base classes of image backbones, and ResNet and DenseNet-121 without their classifiers.

The layers have torchvision's names, dots included, so that its weights and lists of layer names can be used here.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float

from jtrain.nn.backbone_sizes import RESNET_BLOCKS
from jtrain.nn.cpu_kernels.max_pool import stem_pool
from jtrain.nn.layers.conv import Conv
from jtrain.nn.layers.dense import Dense
from jtrain.nn.layers.dropout import Dropout
from jtrain.nn.layers.norm import BatchNorm, Moments, gain_and_shift, scale_and_shift
from jtrain.nn.layers.pooling import pool
from jtrain.nn.layers.remat import remat_if

_BOTTLENECK_RESNETS = ("resnet50", "resnet101")
_DENSENET_121_LAYERS = (6, 12, 24, 16)

Maps = Float[Array, "b h w c"]


class Backbone(nn.Module):
    """The base class of networks that turn normalised images into features, or maps of 1/32 their height and width.

    Call one as `backbone(images, mask, training=...)`. `mask` is False for the examples that only pad the batch.
    """

    width: int = 64
    """The stem's channel count. All other layers scale with it."""
    dtype: DTypeLike = jnp.float32
    remat: bool = False
    drop_path: float = 0.0
    """How often training drops the last residual branch of an example. The rate falls to 0 at the first branch."""

    @nn.nowrap
    def drop(self, branch: Float[Array, "b *rest"], name: str, share: float, training: bool) -> Float[Array, "b *rest"]:
        """Apply stochastic depth (Huang et al., 2016) to a branch that lies at this share of the network's depth."""
        if not (training and self.drop_path * share):
            return branch
        ones = jnp.ones((len(branch), *[1] * (branch.ndim - 1)), branch.dtype)
        return branch * Dropout(self.drop_path * share, name=name)(ones, training=True)

    @nn.nowrap
    def conv(self, x: Maps, name: str, features: int, size: int, stride: int = 1) -> Maps:
        return Conv(features, (size, size), use_bias=False, dtype=self.dtype, stride=stride, name=name)(x)

    @nn.nowrap
    def norm(self, x: Maps, name: str, mask: Bool[Array, " b"], training: bool) -> Maps:
        return BatchNorm(name=name)(x, mask[:, None, None], training=training)


class NormedBackbone(Backbone):
    """The layers that ViT and ConvNeXt share. Both use LayerNorm, and their residual streams are float32."""

    epsilon: float = 1e-6

    @nn.nowrap
    def dense(self, x: Float[Array, "*b in"], name: str, features: int) -> Float[Array, "*b out"]:
        kernel_init = nn.initializers.truncated_normal(0.02)
        return Dense(features, dtype=self.dtype, kernel_init=kernel_init, name=name)(x)

    @nn.nowrap
    def layer_norm(self, x: Float[Array, "*b d"], name: str) -> Float[Array, "*b d"]:
        # A pretrained network has channels far from 0, where a variance from one pass loses digits.
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)(x)

    @nn.nowrap
    def mlp(self, x: Float[Array, "*b d"], name: str, hidden: int) -> Float[Array, "*b d"]:
        expanded = self.dense(x, f"{name}.fc1", hidden)
        # `nn.gelu` goes through erfc, which takes several times as long on a CPU.
        wide = expanded.astype(jnp.float32)
        activated = 0.5 * wide * (1 + lax.erf(wide * 0.5**0.5))
        return self.dense(activated, f"{name}.fc2", x.shape[-1])

    @nn.nowrap
    def project_patches(self, x: Maps, name: str, features: int, side: int) -> Maps:
        """Apply a convolution whose stride is its size, as one matrix product."""
        batch, height, width, channels = x.shape
        rows, columns = height // side, width // side
        patches = x[:, : rows * side, : columns * side].reshape(batch, rows, side, columns, side * channels)
        return self.dense(patches.swapaxes(2, 3).reshape(batch, rows, columns, -1), name, features).astype(jnp.float32)


class Resnet(Backbone):
    """A residual network (He et al., 2016). `kind` is resnet10, resnet18, resnet50 or resnet101.

    It maps normalised images to features. `mask` is False for the examples that only pad the batch.

    >>> net, images, mask = jtrain.nn.Resnet(kind="resnet10", stages=2), np.ones((1, 32, 32, 3)), np.array([True])
    >>> run = lambda key: net.init_with_output(key, images, mask, training=False)
    >>> maps, variables = jax.eval_shape(run, jax.random.key(0))
    >>> maps.shape
    (1, 4, 4, 128)
    """

    kind: str = "resnet18"
    stages: int = 4
    """How many of the four stages to run. Each stage left out doubles the height and width of the output."""

    @nn.compact
    def __call__(self, x: Maps, mask: Bool[Array, " b"], *, training: bool) -> Maps:
        def block(net: Resnet, x: Maps, name: str, width: int, stride: int, share: float) -> Maps:
            layers = [(width, 3, stride), (width, 3, 1)]
            if net.kind in _BOTTLENECK_RESNETS:
                layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            branch = x
            for number, layer in enumerate(layers, 1):
                branch = net.conv(nn.relu(branch) if number > 1 else branch, f"{name}.conv{number}", *layer)
                branch = net.norm(branch, f"{name}.bn{number}", mask, training)
            if stride > 1 or branch.shape[-1] != x.shape[-1]:
                x = net.conv(x, f"{name}.downsample.0", branch.shape[-1], 1, stride)
                x = net.norm(x, f"{name}.downsample.1", mask, training)
            return nn.relu(x + net.drop(branch, f"{name}.drop", share, training))

        x = stem_pool(nn.relu(self.norm(self.conv(x, "conv1", self.width, 7, 2), "bn1", mask, training)))
        apply = remat_if(self.remat, block, static=(2, 3, 4, 5))
        depths = RESNET_BLOCKS[self.kind]
        for stage, blocks in enumerate(depths[: self.stages]):
            for index in range(blocks):
                stride = 2 if stage and not index else 1
                share = (sum(depths[:stage]) + index) / (sum(depths) - 1)
                x = apply(self, x, f"layer{stage + 1}.{index}", self.width << stage, stride, share)
        return x


class Densenet121(Backbone):
    """A densely connected network of 121 layers (Huang et al., 2017).

    It maps normalised images to features. `mask` is False for the examples that only pad the batch.

    >>> net, images, mask = jtrain.nn.Densenet121(), np.ones((1, 32, 32, 3)), np.array([True])
    >>> run = lambda key: net.init_with_output(key, images, mask, training=False)
    >>> maps, variables = jax.eval_shape(run, jax.random.key(0))
    >>> maps.shape
    (1, 1, 1, 1024)
    """

    @nn.compact
    def __call__(self, x: Maps, mask: Bool[Array, " b"], *, training: bool) -> Maps:
        x = self.conv(x, "features.conv0", self.width, 7, 2)
        x = stem_pool(nn.relu(self.norm(x, "features.norm0", mask, training)))
        *early, last = _DENSENET_121_LAYERS
        for block, layers in enumerate(early, 1):
            x = self.dense_block(x, block, layers, f"features.transition{block}.norm", mask, training)
            # The original pools after the 1x1 convolution. Both are linear, so pooling first gives the same result
            # for a quarter of the work.
            x = self.conv(pool(x, (2, 2), "mean"), f"features.transition{block}.conv", x.shape[-1] // 2, 1)
        return self.dense_block(x, len(early) + 1, last, "features.norm5", mask, training)

    @nn.nowrap
    def dense_block(
        self, x: Maps, block: int, layers: int, last_norm: str, mask: Bool[Array, " b"], training: bool
    ) -> Maps:
        """Run a block, and the BatchNorm and ReLU after it.

        Every later layer normalises the same channels. So in training each channel is standardised once, when it is
        made, and those layers only scale and shift it.
        """
        norms: list[BatchNorm] = []
        moments: list[Moments] = []

        def standardise(x: Maps) -> Maps:
            if not training:
                return x
            moments.append(Moments.compute(x, mask[:, None, None]))
            return moments[-1].standardise(x)

        def coefficients(x: Maps, name: str) -> tuple[Array, Array]:
            norms.append(BatchNorm(name=name))
            scale, bias, mean, variance = norms[-1].read(x.shape[-1])
            return (scale, bias) if training else gain_and_shift(scale, bias, mean, variance)

        def layer(net: Densenet121, x: Maps, gain: Array, shift: Array, name: str) -> Maps:
            x = net.conv(nn.relu(scale_and_shift(x, gain, shift)), f"{name}.conv1", 2 * net.width, 1)
            return net.conv(nn.relu(net.norm(x, f"{name}.norm2", mask, training)), f"{name}.conv2", net.width // 2, 3)

        x, apply = standardise(x), remat_if(self.remat, layer, static=(4,))
        for name in (f"features.denseblock{block}.denselayer{number + 1}" for number in range(layers)):
            x = jnp.concatenate([x, standardise(apply(self, x, *coefficients(x, f"{name}.norm1"), name))], axis=-1)
        x = nn.relu(scale_and_shift(x, *coefficients(x, last_norm)))
        if training:
            means, variances, sizes = zip(*moments, strict=True)
            whole = Moments(jnp.concatenate(means), jnp.concatenate(variances), sizes[0])
            for norm in norms:
                norm.track(whole)
        return x
