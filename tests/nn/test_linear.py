"""The linear layer in bfloat16, against float64."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jtrain.nn.layers.dense import Dense


def test_it_has_the_weights_of_flaxs_dense():
    x = np.ones((2, 3), np.float32)
    ours, flax = (layer(4, dtype=jnp.float32).init(jax.random.key(0), x) for layer in (Dense, nn.Dense))
    jax.tree.map(np.testing.assert_array_equal, ours, flax)


def test_each_result_in_bfloat16_is_rounded_only_at_its_end():
    rng = np.random.default_rng(0)
    shapes = (3, 700, 5), (5, 4), (4,), (3, 700, 4)
    arrays = [jnp.asarray(rng.random(shape), jnp.bfloat16) for shape in shapes]

    def apply(x, kernel, bias):
        params = {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}
        return Dense(4, dtype=jnp.bfloat16).apply({"params": params}, x)

    @jax.jit
    def with_gradients(*arrays):
        y, backward = jax.vjp(apply, *arrays[:3])
        return y, *backward(arrays[3])

    x, kernel, bias, cotangent = (np.asarray(array, np.float64) for array in arrays)
    expected = x @ kernel + bias, cotangent @ kernel.T, np.einsum("bti,bto->io", x, cotangent), cotangent.sum((0, 1))
    for actual, exact in zip(with_gradients(*arrays), expected, strict=True):
        assert actual.dtype == jnp.bfloat16
        np.testing.assert_allclose(np.asarray(actual, np.float64), exact, rtol=2**-7)
