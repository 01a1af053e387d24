"""The batched executor and its derivatives, against running each program's tree alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.models import executor
from jtrain.recipes.clevr.models.row_conv import RowConv

TOKENS = (*programs.RESERVED_TOKENS, "union", "count", "scene", "equal_size", "unique")
ARITIES = tuple(map(programs.arity, TOKENS))


def random_programs(rng, rows, length):
    return rng.choice(len(TOKENS), (rows, length), p=np.array([1, 1, 1, 1, 3, 2, 3, 3, 2]) / 17).astype(np.int32)


def test_the_calls_of_any_row_of_ids_build_its_tree():
    rows = np.concatenate([random_programs(np.random.default_rng(0), 3000, 9), np.tile(np.arange(9)[:, None], 9)])
    calls = jax.device_get(jax.jit(jax.vmap(lambda row: executor.schedule(row, ARITIES)))(rows))
    for row, module, first, second, total in zip(rows, *calls, strict=True):
        slots = [None]
        for call in range(total):
            inputs = (slots[first[call]], slots[second[call]])[: ARITIES[module[call]]]
            slots.append(programs.Tree(TOKENS[module[call]], inputs))
        assert slots[-1] == programs.parse([TOKENS[index] for index in row])


@pytest.mark.parametrize(("lanes", "kernel", "residual"), [(1, 3, True), (2, 1, True), (6, 3, False), (3, 5, True)])
def test_outputs_and_gradients(lanes, kernel, residual):
    rng = np.random.default_rng(lanes)
    rows, stem, weights = random_programs(rng, 6, 6), *rng.normal(size=(2, 6, 3, 4, 5)).astype(np.float32)
    rows[:2, 0] = TOKENS.index("union"), TOKENS.index("equal_size")

    def table(modules, inputs):
        shapes = {"kernel": (inputs, 5), "bias": (5,)}
        return {name: jnp.float32(rng.normal(size=(modules, *shape)) / inputs**0.5) for name, shape in shapes.items()}

    tables = {"first": table(9, 5 * kernel**2), "second": table(9, 5 * kernel**2), "merge": table(2, 10)}

    def convolve(layer, row, x, size):
        weight = layer["kernel"][row].reshape(size, size, -1, 5)
        return (
            lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            + layer["bias"][row]
        )

    def run(tables, x, tree):
        inputs, row = [run(tables, x, branch) for branch in tree.inputs] or [x], TOKENS.index(tree.token)
        x = inputs[0]
        if len(inputs) == 2:
            x = jax.nn.relu(convolve(tables["merge"], int(row > 4), jnp.concatenate(inputs, -1), 1))
        hidden = convolve(tables["first"], row, x, kernel)
        return jax.nn.relu(convolve(tables["second"], row, jax.nn.relu(hidden), kernel) + x * residual)

    def alone(tables, stem):
        trees = [programs.parse([TOKENS[index] for index in row]) for row in rows]
        return jnp.concatenate([run(tables, x[None], tree) for x, tree in zip(stem, trees, strict=True)])

    def together(tables, stem):
        return executor.execute(
            tables, stem, rows, executor.Options(ARITIES, RowConv(kernel, by_columns=lanes < 6), residual, lanes)
        )

    def with_gradients(function):
        output, backward = jax.vjp(function, tables, stem)

        def moved(steps):
            return function(jax.tree.map(lambda x: x + steps[0] * jnp.cos(x), tables), stem + steps[1] * weights)

        return jax.tree.leaves((output, backward(weights), jax.jacfwd(moved)(jnp.zeros(2))))

    for actual, expected in zip(jax.jit(lambda: with_gradients(together))(), with_gradients(alone), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
