"""Timing each command and Python call on a workload, cold and warm, and finding its floor."""

import functools
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from benchmarks import ROOT
from benchmarks.cold_start import environment_for
from benchmarks.survey.workloads import WORKLOADS, Files, write_pages

SIZES = ("small", "large")
GROUPS = (*WORKLOADS, "latin_print", "import")

_PACKED = ("ocr", "classify")
_STEPS = {"small": 10, "large": 100}
_PAGES = {"small": 1, "large": 20}
_LINES = {"small": 1, "large": 3000}


class Timing(NamedTuple):
    """One call on one input. The peak and the floors are those of the warm call."""

    call: str
    cold: float
    warm: float
    floor: float
    peak_bytes: int
    floor_bytes: int


class _Timer:
    """Runs calls in new processes. Each call begins with an empty cache."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._numbers = itertools.count()
        self.steps: dict[str, dict[str, Any]] = {}
        """What each command that runs compiled steps has reported of them."""

    def new_path(self) -> Path:
        return self._scratch / str(next(self._numbers))

    def with_steps(self, call: str, arguments: Callable[[], list[str]]) -> Timing:
        """Time a command, beside starting JAX and running the same compiled steps."""
        cold, warm = self._cold_and_warm("command_with_steps", arguments)
        self.steps[call] = warm
        floor = self._start["wall"] + warm["step_seconds"]
        return Timing(call, cold["wall"], warm["wall"], floor, warm["peak_bytes"], self._floor_bytes(warm))

    def with_files(self, call: str, arguments: Callable[[], list[str]], folder: Path) -> Timing:
        """Time a command, beside starting JAX and reading a folder."""
        cold, warm = self._cold_and_warm("command", arguments)
        floor = self._start["wall"] + _time_reading(folder)
        return Timing(call, cold["wall"], warm["wall"], floor, warm["peak_bytes"], self._start["peak_bytes"])

    def in_python(self, call: str, function: str, arguments: Sequence[Any], floor: float, like: str = "") -> Timing:
        """Time a first and a second call in one process. It needs the memory of the steps of the command `like`."""
        result = self._run(function, arguments, self.new_path())
        first, second = result["seconds"]
        return Timing(call, first, second, floor, result["peak_bytes"], self._floor_bytes(self.steps.get(like, {})))

    @functools.cached_property
    def _start(self) -> dict[str, Any]:
        return min((self._run("start", [], self.new_path()) for _ in range(2)), key=lambda result: result["wall"])

    def _floor_bytes(self, steps: dict[str, Any]) -> int:
        return self._start["peak_bytes"] + steps.get("step_bytes", 0)

    def _cold_and_warm(self, function: str, arguments: Callable[[], list[str]]) -> list[dict[str, Any]]:
        cache = self.new_path()
        return [self._run(function, [arguments()], cache) for _ in range(2)]

    def _run(self, function: str, arguments: Sequence[Any], cache: Path) -> dict[str, Any]:
        file = self.new_path()
        command = [sys.executable, "-m", "benchmarks.survey.child", str(file), function, json.dumps(arguments)]
        environment = environment_for(ROOT, cache)
        began = time.perf_counter()
        done = subprocess.run(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, cwd=self._scratch, env=environment, check=False
        )
        wall = time.perf_counter() - began
        if done.returncode:
            raise SystemExit(f"{function} of {arguments} has failed:\n{done.stderr.decode()}")
        return json.loads(file.read_text()) | {"wall": wall}


def survey(group: str, size: str) -> Iterator[Timing]:
    """Time all the calls of one of `GROUPS`, on inputs of one of `SIZES`."""
    with tempfile.TemporaryDirectory() as scratch:
        timer = _Timer(Path(scratch))
        if group == "latin_print":
            yield from _pretrained(timer, size)
        elif group == "import":
            yield from _import(timer, size)
        else:
            yield from _recipe(timer, group, size)


def _recipe(timer: _Timer, name: str, size: str) -> Iterator[Timing]:
    workload = WORKLOADS[name]
    count = getattr(workload, size)
    data = timer.new_path()
    train = _write(workload.write, data / "train", count, seed=0)
    keys: dict[str, Any] = {"steps": _STEPS[size], "eval_every": 0}
    if train.address:
        valid = _write(workload.write, data / "valid", count // 4, seed=1)
        keys |= {"data.train": train.address, "data.valid": valid.address}
    else:
        keys |= {"data.demo_examples": count}
    config = [f"--config={workload.config}", *_flags(keys)]
    runs = [str(timer.new_path()) for _ in range(2)]
    run = runs[0]
    unused = iter(runs)

    def new() -> str:
        return str(timer.new_path())

    yield timer.with_steps("jtrain train", lambda: ["train", *config, f"--workdir={next(unused)}"])
    yield timer.with_steps("jtrain eval", lambda: ["eval", run])
    yield timer.with_steps("jtrain predict", lambda: ["predict", run, *train.inputs, *_flags(workload.predict_keys)])
    if name != "mlp":
        yield timer.with_files("jtrain preview", lambda: ["preview", *config, f"--workdir={new()}"], data)
    if name in _PACKED:
        yield timer.with_files("jtrain pack", lambda: ["pack", *config, new()], data)
    if size == "small":  # The work of these does not depend on the data's size.
        yield timer.with_files("jtrain export", lambda: ["export", run, new()], Path(run))
        yield timer.with_files("jtrain compare", lambda: ["compare", *runs, f"--chart={new()}.png"], Path(run))
        yield timer.with_files("jtrain check", lambda: ["check", *config, "--target=cpu", "--step=train"], data)
        yield timer.in_python("load", "load", [run], _time_reading(Path(run)))

    def as_command(call: str, function: str, arguments: Sequence[Any], like: str) -> Timing:
        steps = timer.steps[like]
        return timer.in_python(call, function, arguments, steps["update_seconds"] or steps["step_seconds"], like)

    yield as_command("Own loop", "own_loop", [workload.config, keys], "jtrain train")
    yield as_command("Run.evaluate", "evaluate", [run], "jtrain eval")
    yield as_command("Run.predict", "predict", [run, workload.predict_keys, train.inputs], "jtrain predict")
    yield as_command("Run.stream", "stream", [run, workload.predict_keys, train.inputs], "jtrain predict")


def _pretrained(timer: _Timer, size: str) -> Iterator[Timing]:
    lines = _write(WORKLOADS["ocr"].write, timer.new_path(), _LINES[size], seed=0)
    pages = _write(write_pages, timer.new_path(), _PAGES[size], seed=0)
    yield timer.with_steps("jtrain predict", lambda: ["predict", "latin_print", *lines.inputs])
    yield timer.with_steps("jtrain predict --pages", lambda: ["predict", "latin_print", *pages.inputs, "--pages"])


def _import(timer: _Timer, size: str) -> Iterator[Timing]:
    """Import random weights, under the names and in the shapes that torchvision gives them."""
    backbone = {"small": "resnet18", "large": "densenet121"}[size]
    manifest = json.loads((ROOT / "tests/parity" / backbone / "manifest.json").read_text())
    folder = timer.new_path()
    folder.mkdir()
    rng = np.random.default_rng(0)
    file = folder / "weights.safetensors"
    save_file({name: rng.random(shape, np.float32) for name, shape in manifest["tensors"].items()}, file)
    tasks = [f"task {number}" for number in range(manifest["config"]["num_outputs"])]
    arguments = ["import", "--config=chexpert", str(file)]
    arguments += _flags({"model.backbone": backbone, "data.tasks": tasks, "metrics.tasks": []})
    yield timer.with_files("jtrain import", lambda: [*arguments, f"--workdir={timer.new_path()}"], folder)


def _write(write: Callable[[Path, int, np.random.Generator], Files], folder: Path, count: int, seed: int) -> Files:
    folder.mkdir(parents=True)
    return write(folder, count, np.random.default_rng(seed))


def _flags(keys: dict[str, Any]) -> list[str]:
    return [f"--config.{name}={value}" for name, value in keys.items()]


def _time_reading(folder: Path) -> float:
    began = time.perf_counter()
    for file in folder.rglob("*"):
        if file.is_file():
            file.read_bytes()
    return time.perf_counter() - began
