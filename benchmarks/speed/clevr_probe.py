"""Metropolis-Hastings on `clevr_engine`'s networks, as one compiled scan and stepped from Python."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import jax

import jtrain
from benchmarks.support import measures
from benchmarks.support.options import Options
from jtrain.recipes.clevr.probe import samplers
from jtrain.recipes.clevr.probe.search import Search

CHAINS = 16
STEPS = 100
ROUNDS = 5
OPTIONS = {"program": "count filter_shape[cube] scene", "answer": ["1"], "confidence": 1.0, "sigma": 0.05, "objects": 5}
UNSET: dict[str, Any] = dict.fromkeys(("question", "generator", "properties", "renderer")) | {
    "method": "metropolis",
    "without": [],
    "add_shape": [],
}


def run(options: Options) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        # What a step costs does not depend on the weights.
        jtrain.train(jtrain.get_config("clevr_engine", {"steps": 1, "data.demo_examples": 50}), folder)
        problem = Search(
            argparse.Namespace(run=folder, checkpoint="best", average=None, **OPTIONS, **UNSET), {}
        ).problem
    scan, step = (jax.jit(functools.partial(x, problem, "metropolis")) for x in (samplers.run, samplers.step))
    keys = jax.random.split(jax.random.key(0), STEPS)
    first = jax.jit(lambda key: samplers.initialize(problem, key, CHAINS))(keys[0])
    alone = [jax.tree.map(lambda x, at=chain: x[at, None], first) for chain in range(CHAINS)]
    listed = list(keys)

    def stepped(current: samplers.Sample) -> None:
        for key in listed:
            current = step(current, key)
            jax.device_get(current)

    ways: dict[str, Callable[[], Any]] = {
        "ours": lambda: jax.device_get(scan(first, keys)),
        "peer": lambda: [*map(stepped, alone)],
        "stepped_together": lambda: stepped(first),
    }
    measures.time_in_turns(ways, 1)
    return measures.summarise(measures.time_in_turns(ways, ROUNDS)) | {
        "work": f"{CHAINS} chains of {STEPS} steps",
        "peer": "the same sampler, stepped from Python one chain at a time",
    }
