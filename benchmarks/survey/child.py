"""Makes one call in this process, and writes its times and memory to a file.

A command is timed by the parent, from launch to exit. A Python call is made twice, and timed here.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.support import memory
from benchmarks.support.spans import covered_seconds

Result = dict[str, Any]


def start() -> Result:
    """Do what any program with a Flax model must."""
    import flax.linen  # noqa: F401
    import jax

    jax.devices()
    return {}


def command(arguments: list[str]) -> Result:
    from jtrain.main import main

    if main(arguments):
        raise SystemExit(1)
    return {}


def command_with_steps(arguments: list[str]) -> Result:
    """Also find the time inside compiled steps, and the most memory that one needs. A command waits for each step."""
    from jtrain.runtime.compilation.program import Program

    spans = []
    updates = []
    needs = {}

    def timed_call(program: Program, *inputs: Any) -> Any:
        compiled = program.compile(*inputs)
        if compiled not in needs:
            sizes: Any = compiled.memory_analysis()
            needs[compiled] = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
        began = time.perf_counter()
        outputs = compiled(*inputs)
        spans.append((began, time.perf_counter()))
        if isinstance(inputs[-1], tuple):  # Only training passes more than a batch.
            updates.append(spans[-1])
        return outputs

    Program.__call__ = timed_call  # type: ignore[method-assign, assignment]
    command(arguments)
    seconds = {"step_seconds": covered_seconds(spans), "update_seconds": covered_seconds(updates)}
    return seconds | {"step_bytes": max(needs.values())}


def load(run: str) -> Result:
    import jtrain

    return _twice(lambda: jtrain.load(run))


def predict(run: str, keys: dict[str, Any], inputs: list[str]) -> Result:
    import jtrain

    model = jtrain.load(run, overrides=keys)
    return _twice(lambda: model.predict(inputs))


def stream(run: str, keys: dict[str, Any], inputs: list[str]) -> Result:
    import jtrain

    model = jtrain.load(run, overrides=keys)
    return _twice(lambda: sum(1 for _ in model.stream(inputs)))


def evaluate(run: str) -> Result:
    import jtrain

    return _twice(jtrain.load(run).evaluate)


def own_loop(config: str, keys: dict[str, Any]) -> Result:
    """The loop of the manual, with all that it advises for speed."""
    import jtrain

    with jtrain.tuned_process():
        return _own_loop(config, keys)


def _own_loop(config: str, keys: dict[str, Any]) -> Result:
    import jax

    import jtrain

    state = jtrain.create_state(jtrain.get_config(config, keys))
    step = jax.jit(jtrain.train_step, donate_argnums=0, compiler_options=state.compiler_options)

    def loop() -> None:
        nonlocal state
        for batch in itertools.islice(jtrain.batches(state), keys["steps"]):
            state, _ = step(state, batch)
        jax.block_until_ready(state)

    return _twice(loop)


def _twice(call: Callable[[], object]) -> Result:
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - began)
    return {"seconds": seconds}


if __name__ == "__main__":
    file, name, arguments = sys.argv[1:]
    result = globals()[name](*json.loads(arguments))
    Path(file).write_text(json.dumps(result | {"peak_bytes": memory.peak_resident_bytes()}))
