"""What a stored config may import. A run can come from anyone, so opening one must not run code that came with it."""

import contextlib
import contextvars
import functools
import inspect
import os
import re
import site
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from jtrain.data.formats import records
from jtrain.errors import InputError
from jtrain.schema.keys import flatten
from jtrain.storage import pretrained
from jtrain.storage.run_folder import StoredConfig
from jtrain.user_code import import_named, searched_folders

_is_trusting = contextvars.ContextVar("is_trusting", default=False)


@contextlib.contextmanager
def trusting(trust_code: bool) -> Iterator[None]:
    """If `trust_code` is set, let the stored configs that are read in this block import anything."""
    token = _is_trusting.set(trust_code or _is_trusting.get())
    try:
        yield
    finally:
        _is_trusting.reset(token)


def is_import_path(name: str) -> bool:
    """Tell an import path from a built-in name, such as `ocr` or `adam`."""
    return "." in name or ":" in name


def check_module(name: str, stored: StoredConfig, overrides: Mapping[str, Any]) -> None:
    """Refuse an import path in a stored config if its module must not be imported. This imports nothing."""
    parts = _parts(name)
    if _is_trusting.get() or not (parts and is_import_path(name)):
        return
    # Importing some of these starts a program.
    if parts[0] in sys.stdlib_module_names or "__main__" in parts[1:]:
        raise _refusal(stored, name, "is part of Python or a program, and not a model's code")
    for module, place in _places(parts).items():
        # Importing a module again runs nothing, as when the user's own config has named it already.
        if module in sys.modules:
            continue
        for folder in _opened_folders(stored, overrides):
            if _lies_in(place, folder):
                raise _refusal(stored, name, f"would run code from {place}, inside the folder that is being opened")


def check_function(name: str, stored: StoredConfig, overrides: Mapping[str, Any]) -> None:
    """Refuse a function that a stored config would call with its own arguments, unless it is made for that."""
    check_module(name, stored, overrides)
    if _is_trusting.get() or _is_users_function(name):
        return
    try:
        parameters = list(inspect.signature(import_named("function", name)).parameters)
    except InputError:
        return  # It cannot be called either. Only training needs it, and reports this.
    except (TypeError, ValueError):
        parameters = []
    if "learning_rate" not in parameters:
        raise _refusal(stored, name, "is an installed function that is no optimiser, and could do anything")


def _refusal(stored: StoredConfig, name: str, reason: str) -> InputError:
    return InputError(
        f"The config of {stored.folder} names {name}, which {reason}. "
        "If you trust whoever made it, add --trust-code, or in Python trust_code=True."
    )


def _parts(name: str) -> list[str]:
    return re.findall(r"\w+", name)  # `pkgutil.resolve_name` ignores a final colon or newline.


def _is_users_function(name: str) -> bool:
    """Tell whether a name is of something in a module that is not installed, and not of what that module imports."""
    parts = _parts(name)
    places = _places(parts)
    module_length = max((len(_parts(module)) for module in places), default=1)
    return len(parts) <= module_length + 1 and not any(map(_is_installed, places.values()))


def _places(parts: Sequence[str]) -> dict[str, Path]:
    """Return the file of each module along an import path. `importlib.util.find_spec` would run the packages."""
    places: dict[str, Path] = {}
    folders = searched_folders()
    for count, part in enumerate(parts, 1):
        module = ".".join(parts[:count])
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            break
        if spec.origin:
            places[module] = Path(spec.origin)
            folders = list(spec.submodule_search_locations or ())
        else:
            # A package without `__init__.py` runs nothing, and is made of every folder that has its name.
            folders = [os.path.join(folder, part) for folder in folders]
    return places


def _opened_folders(stored: StoredConfig, overrides: Mapping[str, Any]) -> list[str]:
    """Return the folder of the run or export, and those of the packs that are opened with it."""
    folders = [os.fspath(stored.folder.path)]
    # A user who typed a pretrained model's name need not know that a downloaded folder has a run of that name.
    if stored.folder.name in pretrained.names():
        folders.append(os.getcwd())
    for address in _texts([*flatten(stored).values(), *overrides.values()]):
        with contextlib.suppress(InputError):
            folders.append(os.path.expanduser(records.parse_address(address)[0]))
    return folders


def _texts(value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _lies_in(place: Path, folder: str) -> bool:
    """Tell whether a file is in the folder, or is reached through a link that is."""
    # A project's folder may be a run and hold the environment too.
    if _is_installed(place):
        return False
    root = os.path.realpath(folder)
    return any(Path(os.path.realpath(step)).is_relative_to(root) for step in (place, *place.parents))


def _is_installed(place: Path) -> bool:
    return any(map(place.is_relative_to, _package_folders()))


@functools.cache
def _package_folders() -> list[str]:
    """Return the folders of installed packages, and jtrain's own."""
    return [*site.getsitepackages(), site.getusersitepackages(), os.fspath(Path(__file__).parents[1])]
