"""Configs: found by name or path, completed with defaults, overridden and checked."""

import ast
import contextlib
import math
import os
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from flax import traverse_util
from ml_collections import ConfigDict

from jtrain.core.defaults import DEFAULTS, LAUNCH_KEYS, PATH_KEYS, RULES, Rule, is_under
from jtrain.core.recipe import find_recipe
from jtrain.core.shipped import find_config, shipped_configs
from jtrain.core.yaml_configs import translate_yaml
from jtrain.data import hub, records
from jtrain.errors import InputError, nearest

ConfigLike: TypeAlias = ConfigDict | Mapping[str, Any] | str | os.PathLike[str]

_KIND_NAMES = {bool: "True or False", int: "a whole number", float: "a finite number", str: "text", list: "a list"}
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def default_config(recipe: str) -> ConfigDict:
    """Return every key of the core and of a recipe at its default, for a config file to change."""
    defaults = {key: None if isinstance(value, type) else value for key, value in _schema(recipe).items()}
    return _nest(defaults | {"recipe": recipe})


def get_config(config: ConfigLike, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Return a complete, checked config from a shipped config's name, a file's path, or a config.

    `overrides` has dotted keys. A value given as text is read as the command line's are.
    """
    overrides = dict(overrides or {})
    if isinstance(config, str | os.PathLike):
        is_yaml = Path(config).suffix.lower() in (".yml", ".yaml")
        config = translate_yaml(os.fspath(config), overrides) if is_yaml else _run_config_file(config)
    given = flatten(config)
    recipe = overrides.get("recipe", given.get("recipe"))
    if not isinstance(recipe, str):
        raise InputError("The config names no recipe. Begin it with jtrain.default_config(RECIPE).")
    schema = _schema(recipe)
    for key in given | overrides:
        if key not in schema:
            raise InputError(f"The config has no key {key}. The nearest is {_nearest_key(key, schema)}.")
    overrides = {key: _parse(value, schema[key]) for key, value in overrides.items()}
    if overrides.get("steps") is not None or overrides.get("epochs") is not None:
        overrides = {"steps": None, "epochs": None} | overrides
    values = flatten(default_config(recipe)) | given | overrides
    for key in path_keys(recipe):
        if isinstance(schema[key], list) and not isinstance(values[key], list | tuple):
            values[key] = [] if values[key] in (None, "") else [values[key]]
    values = {key: checked_value(key, value, schema[key]) for key, value in values.items()}
    check_rules(values, RULES)
    is_on_hub = find_recipe(recipe).starts_from_backbones and hub.is_name(values["init_from"])
    for key in (*path_keys(recipe), *find_recipe(recipe).start_keys, *["init_from"] * (not is_on_hub)):
        values[key] = _absolute(values[key])
    return _nest(values)


def path_keys(recipe: str) -> tuple[str, ...]:
    found = find_recipe(recipe)
    return (*PATH_KEYS, *found.path_keys, *found.validation_path_keys)


def training_paths(config: ConfigDict) -> list[str]:
    """Return all that the config names to train on. Where there is nothing, the recipe uses its demo data."""
    values = map(flatten(config).get, ("data.train", *find_recipe(config.recipe).path_keys))
    return [path for value in values if value for path in (value if isinstance(value, list) else [value])]


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's values under dotted keys."""
    return traverse_util.flatten_dict(config.to_dict() if isinstance(config, ConfigDict) else dict(config), sep=".")


def for_saving(config: ConfigDict) -> dict[str, Any]:
    lasting = {key: value for key, value in flatten(config).items() if not is_under(key, LAUNCH_KEYS)}
    return traverse_util.unflatten_dict(lasting, sep=".")


def check_rules(values: Mapping[str, Any], rules: Mapping[str, Rule]) -> None:
    for key, rule in rules.items():
        if values.get(key) is not None and not rule.holds(values[key]):
            raise InputError(f"{key} is {values[key]!r}, but must be {rule.expectation}.")


def checked_value(key: str, value: Any, default: Any) -> Any:
    """Return `value` as JSON would hold it, if it is of the same kind as `default`."""
    kind, value = _kind(default), _plain(value)
    if value is None and isinstance(default, type):
        return None
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise InputError(f"{key} is {value!r}, but must be {_KIND_NAMES[kind]}.")
    return value


def _schema(recipe: str) -> dict[str, Any]:
    """Each key's default, or its type where it is optional."""
    return flatten(DEFAULTS) | flatten(find_recipe(recipe).defaults)


def _kind(default: Any) -> type:
    return default if isinstance(default, type) else type(_plain(default))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict | ConfigDict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _nest(values: Mapping[str, Any]) -> ConfigDict:
    # Types are checked by `get_config`, which also takes a Path for text and a tuple for a list.
    return ConfigDict(traverse_util.unflatten_dict(_plain(dict(values)), sep="."), type_safe=False).lock()


def _parse(value: Any, default: Any) -> Any:
    if not isinstance(value, str):
        return value
    if isinstance(default, type) and value in ("None", ""):
        return None
    if _kind(default) is bool:
        return _TRUTH.get(value.lower(), value)
    if _kind(default) is not str:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(value)
    return value


def _nearest_key(key: str, schema: Mapping[str, Any]) -> str:
    # A key typed without its section is nearer to the right one than its letters suggest.
    same_ending = [known for known in schema if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return nearest(key, same_ending or schema)


def _absolute(path: Any) -> Any:
    """Saved paths must mean the same from any working directory."""
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    if not isinstance(path, str) or "://" in path:
        return path
    if path.startswith(records.PREFIX):
        name, split = records.parse_address(path)
        is_folder = os.path.isdir(os.path.expanduser(name))
        return f"{records.PREFIX}{_absolute(name)}:{split}" if is_folder else path
    return os.path.abspath(os.path.expanduser(path))


def _run_config_file(name: str | os.PathLike[str]) -> ConfigDict | Mapping[str, Any]:
    if (file := find_config(name)) is None:
        raise InputError(
            f"There is no config {name}. The nearest is {nearest(Path(name).stem, shipped_configs())}. "
            "Give a .py or .yml file's path, or a name from `jtrain list`."
        )
    try:
        make = runpy.run_path(os.fspath(file)).get("get_config")
        config = make() if callable(make) else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        raise InputError(f"{file}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict | Mapping):
        raise InputError(f"{file} must be a Python file with a get_config() that returns the config.")
    return config
