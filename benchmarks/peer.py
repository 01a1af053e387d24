"""A peer in a process and an environment of its own, and timing in turns against it."""

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jtrain.data.cache import cache_folder

# The allocator settings that jtrain makes for itself, so that the peer has them too.
_ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}

PLAIN_TORCH = ("torch", [["torch==2.13.0", "numpy", "pycocoevalcap==1.2"]])
"""The environment of the peers that are written here, for want of an original that still runs."""


def environment(name: str, installs: Sequence[Sequence[str]]) -> Path:
    """Return the Python of an environment in which each of `installs` has been passed to `pip install`."""
    folder = cache_folder() / "peers" / name
    python, stamp = folder / "bin" / "python", folder / "installed.json"
    if not (python.exists() and stamp.exists() and stamp.read_text() == json.dumps(installs)):
        print(f"Installing the peer in {folder}. This is done once.", file=sys.stderr)
        venv.create(folder, clear=True, with_pip=True, symlinks=True)
        for arguments in installs:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True, stdout=sys.stderr)
        stamp.write_text(json.dumps(installs))
    return python


def debian_program(program: str, package: str) -> list[str]:
    """Return the command for a program. If the system lacks it, its Debian package is unpacked in the cache."""
    if installed := shutil.which(program):
        return [installed]
    folder = cache_folder() / "peers" / package
    root = folder / "root"
    if not root.exists():
        if not shutil.which("apt-get"):
            raise SystemExit(f"This benchmark needs {program}. Install it, and put it on PATH.")
        print(f"Unpacking {package} in {folder}. This is done once.", file=sys.stderr)
        for part in ("lists", "archives"):
            (folder / part / "partial").mkdir(parents=True, exist_ok=True)
        apt = [
            "apt-get",
            "-qq",
            f"-oDir::State::lists={folder}/lists",
            f"-oDir::Cache={folder}",
            "-oDebug::NoLocking=1",
        ]
        for action in (["update"], ["install", "--download-only", "--no-install-recommends", "--yes", package]):
            subprocess.run([*apt, f"-oDir::Cache::archives={folder}/archives", *action], check=True, stdout=sys.stderr)
        for archive in (folder / "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, folder / "partial"], check=True)
        (folder / "partial").rename(root)
    libraries = os.pathsep.join(map(str, [root / "usr/lib", *root.glob("**/lib/*-linux-gnu")]))
    return ["env", f"LD_LIBRARY_PATH={libraries}", str(root / "usr/bin" / program)]


@contextlib.contextmanager
def start(python: Path, script: Path, settings: dict[str, Any]) -> Iterator[Callable[[], dict[str, Any]]]:
    """Yield a function that has the peer do its work once, and returns the JSON line with which it answers."""
    command = [str(python), str(script), json.dumps(settings)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=_ALLOCATOR | os.environ) as process:

        def ask() -> dict[str, Any]:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise SystemExit(f"The peer {script.name} has failed; its error is above.")
            return json.loads(answer)

        yield ask


def time_in_turns(ours: Callable[[], object], peer: Callable[[], object], warm_up: int, rounds: int) -> dict[str, Any]:
    """Alternate the two, so that a machine that slows down slows both. `ratio` is the peer's median over ours."""
    seconds: dict[str, list[float]] = {"ours": [], "peer": []}
    for _ in range(warm_up + rounds):
        for name, work in (("ours", ours), ("peer", peer)):
            time.sleep(0.25)  # The other side's idle threads spin for a while before they sleep.
            began = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - began)
    seconds = {name: times[warm_up:] for name, times in seconds.items()}
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    return {
        "ratio": round(medians["peer"] / medians["ours"], 3),
        **{f"{name}_seconds": round(median, 4) for name, median in medians.items()},
        **{f"{name}_range": [round(min(times), 4), round(max(times), 4)] for name, times in seconds.items()},
        "rounds": rounds,
    }
