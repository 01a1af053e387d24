"""The linear layer of the transformers and the image backbones."""

import flax.linen as nn
from jax import Array
from jaxtyping import Float

from jtrain.nn.cpu_kernels.linear import add_bias, project


class Dense(nn.Dense):
    """Flax's `Dense` with a bias, which trains faster on a CPU."""

    @nn.compact
    def __call__(self, x: Float[Array, "*b in"]) -> Float[Array, "*b out"]:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features), self.param_dtype)
        bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        return add_bias(project(x.astype(self.dtype), kernel.astype(self.dtype)), bias.astype(self.dtype))
