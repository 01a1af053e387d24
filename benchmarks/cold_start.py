"""python -m benchmarks.cold_start [NAME...]: what a user waits for with an empty cache, beside an earlier commit."""

import argparse
import compileall
import contextlib
import io
import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import ROOT

_SHORT = {"steps": 40}
RUNS: dict[str, tuple[str, dict[str, Any]]] = {
    "ocr": ("ocr", _SHORT),
    "demo": ("ocr", {}),
    "densenet": ("chexpert", {"steps": 1, "model.pretrained": None, "data.demo_examples": 32}),
    "classify": ("classify", _SHORT),
    "caption": ("caption", _SHORT),
    "clevr": ("clevr_generator", _SHORT),
    "layout": ("layout", _SHORT),
    "csg": ("csg", _SHORT | {"eval_examples": 32}),
    "mlp": ("xor", _SHORT),
}
"""Each run's config, and its changes to that."""


def environment_for(tree: Path, cache: Path) -> dict[str, str]:
    """Return the variables under which a new process runs the jtrain in `tree`, with this cache and no other."""
    inherited = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    search_path = os.pathsep.join(filter(None, [str(tree), str(ROOT), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": search_path, "JTRAIN_CACHE": str(cache)}


@contextlib.contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    """Provide a folder with the package and the configs of another commit."""
    archive = subprocess.check_output(["git", "archive", commit, "jtrain", "configs"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(archive)) as members:
            members.extractall(folder, filter="data")
        # An installed package has its bytecode, which Python may have been told not to write.
        for tree in (Path(folder), ROOT):
            compileall.compile_dir(tree / "jtrain", quiet=1)
        yield Path(folder)


def train(tree: Path, config: str, keys: dict[str, Any], cache: Path) -> dict[str, Any]:
    """Train with the jtrain in `tree`, in a new process, and return its times and its last metrics."""
    with tempfile.TemporaryDirectory() as run:
        flags = [f"--config=configs/{config}.py", f"--workdir={run}", *(f"--config.{x}={keys[x]}" for x in keys)]
        environment = environment_for(tree, cache)
        command = [sys.executable, "-m", "benchmarks.support.timed_command", *flags]
        began = time.time()
        cpu_before = _children_cpu_seconds()
        done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr)
        seconds = time.time() - began
        cpu_seconds = _children_cpu_seconds() - cpu_before
        timed = json.loads(done.stdout)
        rows = {row["split"]: row for row in map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())}
    return {
        "seconds": round(seconds, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "compile_seconds": timed["compile_seconds"],
        "seconds_to_first_row": round(timed["first_row_at"] - began, 1),
        "examples_per_second": round(rows["train"]["examples_per_second"], 1),
    } | {name: x for name, x in rows.get("valid", {}).items() if name in ("cer", "auroc")}


def _children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cold_start", description=__doc__.partition(": ")[2])
    parser.add_argument("names", metavar="NAME", nargs="*", default=[*RUNS], help=f"of {', '.join(RUNS)}; default: all")
    parser.add_argument("--baseline", metavar="COMMIT", default="b94440a", help="default: the first release")
    given = parser.parse_args()
    unknown = [name for name in given.names if name not in RUNS]
    if unknown:
        parser.error(f"there is no run {unknown[0]}; choose from {', '.join(RUNS)}")
    with checked_out(given.baseline) as baseline:
        for name in given.names:
            config, keys = RUNS[name]
            result: dict[str, Any] = {"name": name}
            for side, tree in (("ours", ROOT), ("baseline", baseline)):
                with tempfile.TemporaryDirectory() as cache:
                    result[side] = train(tree, config, keys, Path(cache))
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
