"""Importing an original at one commit, and making its networks small."""

import contextlib
import functools
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn

CLONES = Path()
# The originals import these for loading data, logging and plotting, none of which is run.
_UNUSED = ["cv2", "gdown", "imgaug", "imgaug.augmenters", "albumentations", "albumentations.core.transforms_interface"]
_UNUSED += ["lmdb", "pandas", "prefetch_generator", "pretrainedmodels", "matplotlib", "matplotlib.pyplot", "stats_lib"]


@contextlib.contextmanager
def checkout(repository, commit, subfolder=""):
    """Make an original importable, with `.cuda()` doing nothing. Its modules replace any of the same name."""
    root = Path(_extract(repository, commit).name)
    sys.modules |= {name: mock.MagicMock() for name in _UNUSED if name not in sys.modules}
    own = {path.stem for path in (root / subfolder).iterdir()} - {*_UNUSED}
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]
    with (
        mock.patch.object(sys, "path", [str(root / subfolder), *sys.path]),
        mock.patch.object(torch.Tensor, "cuda", lambda self, *_: self),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        yield root


@functools.cache
def _extract(repository, commit):
    git, folder = ["git", "-C", CLONES / repository], tempfile.TemporaryDirectory()
    paths = subprocess.check_output([*git, "ls-tree", "-r", "--name-only", commit], text=True).splitlines()
    code = [path for path in paths if path.endswith((".py", ".yml", ".yaml"))]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output([*git, "archive", commit, *code]))) as archive:
        archive.extractall(folder.name, filter="data")
    return folder


@contextlib.contextmanager
def narrowed(widths):
    """Replace the layer widths that an original has in its code. `widths` gives the new one for each."""

    def narrow(original):
        def construct(self, *sizes, **named):
            original(self, *map(replace, sizes), **{name: replace(size) for name, size in named.items()})

        return construct

    def replace(size):
        return widths.get(size, size) if isinstance(size, int) else size

    with contextlib.ExitStack() as stack:
        for layer in (nn.Conv2d, nn.Conv3d, nn.BatchNorm2d, nn.BatchNorm3d, nn.Linear, nn.GRU):
            stack.enter_context(mock.patch.object(layer, "__init__", narrow(layer.__init__)))
        yield
