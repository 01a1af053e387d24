"""Finding a recipe by the name that a config gives. Built-in recipes are imported only when they are asked for."""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

from jtrain.errors import InputError, nearest
from jtrain.schema.core import Config
from jtrain.user_code import import_named

if TYPE_CHECKING:
    from jtrain.contract.recipe import Recipe

_BUILT_IN = "jtrain.recipes"
_given_classes: dict[str, type | None] = {}


class _ClassName(str):
    """A recipe's import path that also holds its class, since one defined in a function cannot be imported."""

    recipe: type


def name_recipe(recipe: Any) -> Any:
    """Return the name under which a config holds a recipe that was given as a class. Anything else is unchanged."""
    if not isinstance(recipe, type):
        return recipe
    name = _ClassName(f"{recipe.__module__}:{recipe.__qualname__}")
    name.recipe = recipe
    # A run's config.json has only the name, so a class that is not found under it is remembered.
    is_found = getattr(sys.modules.get(recipe.__module__), recipe.__qualname__, None) is recipe
    _given_classes[name] = None if is_found else recipe
    return name


def built_in_recipes() -> list[str]:
    """Return the names of the packages in `jtrain.recipes`, without importing them."""
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(_BUILT_IN).__path__)]


def built_in_schema(name: str) -> type[Config] | None:
    """Return the config keys of the built-in recipe of this name, if there is one. This does not import JAX."""
    return importlib.import_module(f"{_BUILT_IN}.{name}.config").SCHEMA if name in built_in_recipes() else None


def find_recipe(name: str) -> "type[Recipe]":
    """Return a built-in recipe by its name, or a user's own by `package.module:Class`."""
    built_in = built_in_recipes()
    if name in built_in:
        return importlib.import_module(f"{_BUILT_IN}.{name}.recipe").RECIPE
    if "." not in name and ":" not in name:
        raise InputError(f"There is no recipe {name!r}. The nearest is {nearest(name, built_in)!r}.")
    from jtrain.contract.recipe import Recipe

    found = name.recipe if isinstance(name, _ClassName) else _given_classes.get(name) or _import_recipe(name)
    if not (isinstance(found, type) and issubclass(found, Recipe)):
        raise InputError(f"{name} is not a subclass of jtrain.Recipe.")
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"{name} lacks {', '.join(missing)}, which every recipe must define.")
    return found


def _import_recipe(name: str) -> Any:
    try:
        return import_named("recipe", name)
    except InputError:
        if not (name.startswith("__main__:") or "<locals>" in name):
            raise
    raise InputError(
        f"The recipe {name} was defined in a notebook, a script or a function, and is not defined here. Define it "
        'again and pass overrides={"recipe": CLASS}, or move it to a module and pass --config.recipe=MODULE:CLASS.'
    )
