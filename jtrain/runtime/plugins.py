"""JAX's accelerator plugins, and whether they have hardware to run on. This must work before JAX is imported."""

import contextlib
import importlib.util
import os
import pkgutil
import sys
import types
from collections.abc import Iterator

CUDA_PACKAGES = ("jax_cuda12_plugin", "jax_cuda13_plugin")
# JAX starts its CUDA backend only if one of these exists.
_NVIDIA_DEVICES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")


def may_use_accelerator() -> bool:
    """Tell whether JAX may run on more than the CPU. Asking JAX would start it before the hosts are connected."""
    is_installed = _installed() - _idle_cuda() or importlib.util.find_spec("libtpu")
    return bool(is_installed) and os.environ.get("JAX_PLATFORMS") != "cpu"


@contextlib.contextmanager
def skipping_idle_cuda() -> Iterator[None]:
    """Where there is no GPU, keep JAX from loading its CUDA plugin, as when that is installed for `jtrain check`.

    JAX has no switch for this, and would print a traceback and a page of warnings. It gets empty modules instead.
    """
    idle = _idle_cuda()
    with contextlib.ExitStack() as stack:
        for name in {*idle, *CUDA_PACKAGES} - sys.modules.keys() if idle else ():
            sys.modules[name] = empty = types.ModuleType(name)
            vars(empty)["initialize"] = lambda: None
            stack.callback(sys.modules.pop, name)
        yield


def _installed() -> set[str]:
    package = importlib.util.find_spec("jax_plugins")
    folders = package.submodule_search_locations if package else None
    return {module.name for module in pkgutil.iter_modules(folders or [], "jax_plugins.")}


def _idle_cuda() -> set[str]:
    # A user who has asked for a platform by name should see why it does not start.
    if any(map(os.path.exists, _NVIDIA_DEVICES)) or os.environ.get("JAX_PLATFORMS") not in (None, "", "cpu"):
        return set()
    return {name for name in _installed() if "cuda" in name}
