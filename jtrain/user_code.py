"""Importing the code that a user names, such as a recipe, without putting the working directory on `sys.path`.

On that path, any library that looks for a plugin or an optional package would find, and run, a downloaded file.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from jtrain.errors import InputError

CONFIG_MODULE = "<config>"
"""The `__name__` that a config file is run under."""


class _OwnModules:
    """Python's last resort for a top-level module. It finds one that was named, or that the user's own code imports."""

    def __init__(self) -> None:
        self.folder: str | None = None
        self.named: set[str] = set()
        self.found: dict[str, str] = {}
        """The folder of each module that has been found."""

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.append(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None:
            return None
        importer = _importing_package()
        if name in self.named or importer == CONFIG_MODULE:
            folder = self.folder
        else:
            folder = self.found.get(importer) or self.found.get(name)
        if folder is None:
            return None
        spec = PathFinder.find_spec(name, [folder])
        if spec:
            self.found[name] = folder
        return spec


_own = _OwnModules()


def search_working_directory() -> None:
    """From now on, look there for the modules that `import_named` is given, and for those that they import."""
    _own.folder = os.getcwd()
    _own.install()


def searched_folders() -> list[str]:
    """Return the folders in which `import_named` looks for a module, in order."""
    return [*sys.path, _own.folder] if _own.folder else [*sys.path]


def own_modules() -> dict[str, str]:
    """Return what another process must pass to `add_own_modules`, to unpickle the user's objects."""
    return dict(_own.found)


def add_own_modules(found: Mapping[str, str]) -> None:
    _own.found |= found
    _own.install()


def import_named(role: str, name: str) -> Any:
    """Return the object that a user has named as `package.module:name`."""
    _own.named.add(name.replace(":", ".").partition(".")[0])
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"The {role} {name} cannot be imported: {error}. Is its module installed, or in the working directory?"
        ) from None


def _importing_package() -> str:
    """Return the top-level name of the module that has asked for an import."""
    frame = inspect.currentframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module != __name__ and package not in ("importlib", "_frozen_importlib", "_frozen_importlib_external"):
            return package
        frame = frame.f_back
    return ""
