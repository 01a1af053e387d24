"""Installs each peer apart from jtrain, once."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

from jtrain.data.cache import cache_folder

# Each list is passed to `pip install`, in turn.
_INSTALLS = {
    # For the peers that are written here, for want of an original that still runs.
    "torch": [["torch==2.13.0", "numpy", "pycocoevalcap==1.2"]],
    # vietocr's own pins no longer install, and its data loader needs NumPy 1.
    "vietocr": [
        ["torch==2.14.1", "torchvision==0.29.1", "einops"],
        ["numpy==1.26.4", "albumentations==1.4.2", "opencv-python-headless<4.11", "lmdb", "matplotlib"],
        ["numpy==1.26.4", "gdown", "six", "shapely", "prefetch_generator", "h5py"],
        ["--no-deps", "vietocr==0.3.13", "imgaug==0.4.0"],
    ],
    "timm": [["torch==2.14.1", "torchvision==0.29.1", "timm==1.1.0", "transformers==5.27.1"]],
    "rapidocr": [["rapidocr==3.10.0", "onnxruntime"]],
    "kraken": [["kraken==7.1.1", "torch==2.9.1", "torchvision==0.24.1"]],
}


def python_of(name: str, offline: bool) -> Path:
    """Return an environment's Python. Offline, one that is not installed yet gives way to our own."""
    folder = cache_folder() / "peers" / name
    installs = _INSTALLS[name]
    python = folder / "bin" / "python"
    stamp = folder / "installed.json"
    if python.exists() and stamp.exists() and stamp.read_text() == json.dumps(installs):
        return python
    if offline:
        return Path(sys.executable)
    print(f"Installing the peer in {folder}. This is done once.", file=sys.stderr)
    venv.create(folder, clear=True, with_pip=True, symlinks=True)
    for arguments in installs:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True, stdout=sys.stderr)
    stamp.write_text(json.dumps(installs))
    return python


def debian_program(program: str, package: str) -> list[str]:
    """Return the command for a program. If the system lacks it, its Debian package is unpacked in the cache."""
    installed = shutil.which(program)
    if installed:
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
