"""The operations with hand-written gradients, under JAX's other transformations, against plain XLA operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jtrain.nn.cpu_kernels import conv2d, conv3d, linear
from jtrain.nn.cpu_kernels.gradients import call_with_gradient
from jtrain.nn.cpu_kernels.lstm import lstm_cell, lstm_scan
from jtrain.nn.cpu_kernels.max_pool import stem_pool
from jtrain.nn.layers.pooling import pool


def plain_conv(x, kernel, stride=1):
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def plain_conv3d(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1,) * 3, [(2, 1)] * 3, dimension_numbers=("NXYZC", "XYZIO", "NXYZC"))


def plain_pool(x, size, stride, padding):
    paddings = (0, 0), (padding, padding), (padding, padding), (0, 0)
    return lax.reduce_window(x, -np.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), paddings)


def plain_lstm(projected, bias, kernel):
    def step(state, inputs):
        hidden, cell = lstm_cell(inputs + bias + state[0] @ kernel, state[1])
        return (hidden, cell), hidden

    return lax.scan(step, (jnp.zeros((len(bias), len(kernel))),) * 2, projected)[1]


OPERATIONS = {
    "pointwise": (linear.project, jnp.matmul, [(2, 3, 4), (4, 5)]),
    "conv": (conv2d.convolve, plain_conv, [(2, 4, 5, 3), (3, 3, 3, 2)]),
    "lstm": (lstm_scan, plain_lstm, [(4, 2, 12), (2, 12), (3, 12)]),
    "pool": (lambda x: pool(x, (2, 2), "max"), lambda x: plain_pool(x, 2, 2, 0), [(2, 4, 5, 3)]),
    "stem": (lambda x: stem_pool(x**2), lambda x: plain_pool(x**2, 3, 2, 1), [(2, 4, 5, 3)]),
    "strided": (lambda *x: conv2d.convolve(*x, 2), lambda *x: plain_conv(*x, 2), [(2, 4, 5, 3), (3, 3, 3, 2)]),
    "winograd": (conv2d.convolve, plain_conv, [(2, 8, 8, 128), (3, 3, 128, 128)]),
    "winograd rows": (conv2d.convolve, plain_conv, [(2, 64, 64, 64), (3, 3, 64, 32)]),
    "conv3d": (conv3d.convolve, plain_conv3d, [(1, 4, 4, 4, 2), (4, 4, 4, 2, 3)]),
}
QUICK = "pointwise", "conv", "lstm", "pool"


def draw(shapes, seed):
    rng = np.random.default_rng(seed)
    return tuple(np.float32(rng.normal(size=shape) / np.prod(shape[:-1]) ** 0.5) for shape in shapes)


def assert_agree(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=1e-4 * np.abs(y).max())


def derivatives(function, inputs, tangents):
    def loss(inputs):
        return jnp.sin(function(*inputs)).sum()

    def moved(steps):
        return loss([x + step * tangent for x, step, tangent in zip(inputs, steps, tangents, strict=False)])

    def of_first(x):
        return loss((x, *inputs[1:]))

    examples = jnp.stack([inputs[0], tangents[0]])
    return {
        "jvp": jax.jvp(function, inputs, tangents),
        "jvp of one input": jax.jvp(of_first, inputs[:1], tangents[:1]),
        "jacfwd": jax.jacfwd(moved)(jnp.zeros(3)),
        "vmap of grad": jax.vmap(lambda x: jax.grad(loss)((x, *inputs[1:])))(examples),
        "grad of vmap": jax.grad(lambda xs, rest: jax.vmap(lambda x: loss((x, *rest)))(xs).sum(), (0, 1))(
            examples, inputs[1:]
        ),
        "jvp of grad": jax.jvp(jax.grad(loss), (inputs,), (tangents,))[1],
    }


@pytest.mark.parametrize("name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in OPERATIONS])
def test_every_derivative_is_that_of_the_plain_operation(name):
    ours, plain, shapes = OPERATIONS[name]
    run = jax.jit(derivatives, static_argnums=0)
    inputs, tangents = draw(shapes, 0), draw(shapes, 1)
    assert_agree(run(ours, inputs, tangents), run(plain, inputs, tangents))


@pytest.mark.parametrize("name", ["pool", "stem"])
def test_forward_mode_breaks_a_pools_ties_as_the_gradient_does(name):
    function, ones = OPERATIONS[name][0], jnp.ones((1, 4, 4, 1))
    np.testing.assert_array_equal(jax.jit(jax.jacfwd(function))(ones), jax.jit(jax.jacrev(function))(ones))


def marked_sine(x):
    """Its hand-written gradient is ten times too large, which shows where it is used."""
    return call_with_gradient(lambda x: (jnp.sin(x), jnp.cos(x)), lambda cos, cotangent: (10 * cos * cotangent,), x)


def in_a_scan(function):
    return lambda xs: lax.map(function, xs)


def on_a_mesh(function):
    rows = jax.P("rows")
    return jax.shard_map(function, mesh=jax.sharding.Mesh(jax.devices()[:1], "rows"), in_specs=rows, out_specs=rows)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap, jax.checkpoint, in_a_scan, on_a_mesh, jax.pmap])
def test_only_reverse_mode_takes_the_hand_written_gradient(transform):
    function, x = transform(marked_sine), jnp.array([[0.1, 0.2, 0.3]])
    assert_agree(jax.jvp(function, (x,), (x,)), (np.sin(x), x * np.cos(x)))
    assert_agree(jax.linearize(function, x)[1](x), x * np.cos(x))
    assert_agree(jax.grad(lambda x: function(x).sum())(x), 10 * np.cos(x))


def test_forward_mode_can_be_differentiated_again():
    assert_agree(jax.jacfwd(jax.jacfwd(marked_sine))(0.3), -np.sin(0.3))
    assert_agree(jax.grad(jax.jacfwd(marked_sine))(0.3), -np.sin(0.3))
