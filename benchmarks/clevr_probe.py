"""Metropolis-Hastings on `clevr_engine`'s networks, as one compiled scan and stepped from Python."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax

import jtrain
from jtrain.recipes.clevr.probe import samplers
from jtrain.recipes.clevr.probe.search import Search

CHAINS, STEPS, ROUNDS = 16, 100, 5
OPTIONS = {"program": "count filter_shape[cube] scene", "answer": ["1"], "confidence": 1.0, "sigma": 0.05, "objects": 5}
UNSET: dict[str, Any] = dict.fromkeys(("question", "generator", "properties", "renderer")) | {
    "without": [],
    "add_shape": [],
}


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        # What a step costs does not depend on the weights.
        jtrain.train(jtrain.get_config("clevr_engine", {"steps": 1, "data.demo_scenes": 50}), folder)
        problem = Search(argparse.Namespace(run=folder, checkpoint="best", **OPTIONS, **UNSET), {}).problem
    scan, step = (jax.jit(functools.partial(x, problem, "metropolis")) for x in (samplers.run, samplers.step))
    keys = jax.random.split(jax.random.key(0), STEPS)
    first = jax.jit(lambda key: samplers.begin(problem, key, CHAINS))(keys[0])
    alone, listed = [jax.tree.map(lambda x, at=chain: x[at, None], first) for chain in range(CHAINS)], list(keys)

    def stepped(current: samplers.Sample) -> None:
        for key in listed:
            jax.device_get(current := step(current, key))

    ways: dict[str, Callable[[], Any]] = {
        "compiled": lambda: jax.device_get(scan(first, keys)),
        "stepped": lambda: [*map(stepped, alone)],
        "stepped_together": lambda: stepped(first),
    }
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + ROUNDS):
        for name, way in ways.items():
            began = time.perf_counter()
            way()
            rates[name].append(CHAINS * STEPS / (time.perf_counter() - began))
    medians = {name: statistics.median(own[1:]) for name, own in rates.items()}
    figures = {f"{name}_samples_a_second": round(rate) for name, rate in medians.items()}
    return {"ratio": round(medians["compiled"] / medians["stepped"], 2)} | figures
