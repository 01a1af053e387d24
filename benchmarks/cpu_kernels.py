"""python -m benchmarks.cpu_kernels [NAME...]: each CPU kernel beside XLA's own operation, with its gradient."""

import argparse
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.support import measures
from jtrain.nn.cpu_kernels import conv2d, conv3d, depthwise, linear, lstm, max_pool
from jtrain.nn.layers.pooling import pool
from jtrain.runtime import process
from jtrain.runtime.compilation.compiler_options import compiler_options


class Case(NamedTuple):
    """A kernel, the plain operation, and the shapes of their arguments in one of the shipped models."""

    ours: Callable[..., Array]
    plain: Callable[..., Array]
    shapes: Sequence[tuple[int, ...]]
    dtype: Any = jnp.float32


def _convolution(inputs: tuple[int, ...], features: int, stride: int = 1) -> Case:
    ours, plain = (functools.partial(method, stride=stride) for method in (conv2d.convolve, conv2d.xla_convolve))
    return Case(ours, plain, [inputs, (3, 3, inputs[-1], features)])


def _in_a_loop(case: Case) -> Case:
    """As under `optimizer.accumulate`."""

    def looped(function: Callable[..., Array]) -> Callable[..., Array]:
        return lambda batches, kernel: lax.map(lambda x: function(x, kernel), batches)

    inputs, kernel = case.shapes
    return Case(looped(case.ours), looped(case.plain), [(2, *inputs), kernel])


def _plain_pool(x: Array, size: int, padding: int) -> Array:
    paddings = (0, 0), (padding, padding), (padding, padding), (0, 0)
    return lax.reduce_window(x, -np.inf, lax.max, (1, size, size, 1), (1, 2, 2, 1), paddings)


def _plain_conv3d(x: Array, kernel: Array) -> Array:
    return lax.conv_general_dilated(x, kernel, (1,) * 3, [(2, 1)] * 3, dimension_numbers=("NXYZC", "XYZIO", "NXYZC"))


def _plain_lstm(projected: Array, bias: Array, kernel: Array) -> Array:
    def step(state: lstm.LstmState, inputs: Array) -> tuple[lstm.LstmState, Array]:
        hidden, cell = lstm.lstm_cell(inputs + bias + state[0] @ kernel, state[1])
        return (hidden, cell), hidden

    zeros = jnp.zeros((len(bias), len(kernel)))
    return lax.scan(step, (zeros, zeros), projected)[1]


def _two_layers(product: Callable, add: Callable) -> Callable[..., Array]:
    """A linear layer is slow only where its cotangent is computed by the layer after it."""

    def layers(x: Array, expand: Array, bias: Array, contract: Array) -> Array:
        hidden = add(product(x, expand), bias)
        return product(hidden * (1 + lax.erf(hidden)), contract)

    return layers


_LINEAR = Case(
    _two_layers(linear.project, linear.add_bias),
    _two_layers(jnp.matmul, jnp.add),
    [(16, 197, 192), (192, 768), (768,), (768, 192)],
)
CASES = {
    "winograd": _convolution((16, 8, 40, 256), 256),
    "winograd_rows": _convolution((16, 40, 40, 128), 32),
    "conv_of_one_image": _convolution((1, 32, 160, 64), 64),
    "conv_in_a_loop": _in_a_loop(_convolution((16, 14, 14, 256), 512, stride=2)),
    "conv3d": Case(conv3d.convolve, _plain_conv3d, [(2, 16, 16, 16, 64), (4, 4, 4, 64, 128)]),
    "depthwise": Case(depthwise.depthwise_convolve, depthwise.xla_depthwise, [(4, 6, 96, 192), (3, 3, 192)]),
    "linear": _LINEAR,
    "linear_bfloat16": _LINEAR._replace(dtype=jnp.bfloat16),
    "lstm": Case(lstm.lstm_scan, _plain_lstm, [(46, 64, 1024), (64, 1024), (256, 1024)]),
    "max_pool": Case(lambda x: pool(x, (2, 2), "max"), lambda x: _plain_pool(x, 2, 0), [(16, 32, 160, 64)]),
    "stem_pool": Case(max_pool.stem_pool, lambda x: _plain_pool(x, 3, 1), [(4, 112, 112, 64)]),
}


def measure(case: Case) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    arguments = [jnp.asarray(0.05 * rng.random(shape), case.dtype) for shape in case.shapes]

    def compiled(function: Callable[..., Array]) -> Callable[[], object]:
        gradient = jax.grad(lambda arguments: jnp.square(function(*arguments).astype(jnp.float32)).sum())
        program = jax.jit(gradient).lower(arguments).compile(compiler_options(jax.devices(), deterministic=False))
        return lambda: jax.block_until_ready(program(arguments))

    works = {"ours": compiled(case.ours), "peer": compiled(case.plain)}
    seconds: dict[str, list[float]] = {side: [] for side in works}
    for _ in range(3):
        for side, work in works.items():
            seconds[side].append(measures.time_repeated(work))
    return measures.summarise(seconds)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu_kernels", description=__doc__.partition(": ")[2])
    parser.add_argument("names", metavar="NAME", nargs="*", default=[*CASES], help=f"of {', '.join(CASES)}")
    given = parser.parse_args()
    unknown = [name for name in given.names if name not in CASES]
    if unknown:
        parser.error(f"there is no kernel {unknown[0]}; choose from {', '.join(CASES)}")
    with process.tuned_process():
        for name in given.names:
            print(json.dumps({"name": name, "jax": jax.__version__} | measure(CASES[name])), flush=True)


if __name__ == "__main__":
    main()
