"""A linear layer's product and bias, in the forms that XLA runs fastest on a CPU."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jtrain.nn.cpu_kernels.gradients import call_with_gradient

Inputs = Float[Array, "*b in"]
Kernel = Float[Array, "in out"]
Outputs = Float[Array, "*b out"]


def project(x: Inputs, kernel: Kernel) -> Outputs:
    """Return `x @ kernel`, with a faster gradient."""
    return call_with_gradient(lambda x, kernel: (_matmul(x, kernel), (x, kernel)), _project_bwd, x, kernel)


def _project_bwd(inputs: tuple[Inputs, Kernel], cotangent: Outputs) -> tuple[Inputs, Kernel]:
    """With the automatic gradient, XLA computes the cotangent a second time in a slow, transposed layout."""
    x, kernel = inputs
    rows, cotangent_rows = (array.reshape(-1, array.shape[-1]) for array in (x, cotangent))
    return _matmul(cotangent, kernel.T), _matmul(rows.T, cotangent_rows)


def _matmul(x: Inputs, kernel: Kernel) -> Outputs:
    return _bfloat16_matmul(x, kernel) if x.dtype == kernel.dtype == jnp.bfloat16 else x @ kernel


@jax.jit
def _bfloat16_matmul(x: Inputs, kernel: Kernel) -> Outputs:
    """XLA uses a CPU's bfloat16 instructions only for a product whose result is float32."""

    def through_float32(x: Inputs, kernel: Kernel) -> Outputs:
        return jnp.matmul(x, kernel, preferred_element_type=jnp.float32).astype(x.dtype)

    return lax.platform_dependent(x, kernel, cpu=through_float32, default=jnp.matmul)


def add_bias(y: Outputs, bias: Float[Array, " out"]) -> Outputs:
    """Return `y + bias`. In bfloat16 the automatic gradient would round after every addition, and slowly."""
    if y.dtype != jnp.bfloat16:
        return y + bias
    return call_with_gradient(lambda y, bias: (y + bias, None), _add_bias_bwd, y, bias)


def _add_bias_bwd(_: None, cotangent: Outputs) -> tuple[Outputs, Float[Array, " out"]]:
    rows = cotangent.reshape(-1, cotangent.shape[-1])
    return cotangent, rows.sum(0, jnp.float32).astype(cotangent.dtype)
