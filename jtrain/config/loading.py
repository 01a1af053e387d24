"""Loading a config: finding it, completing it with defaults, applying overrides and checking every value."""

import ast
import contextlib
import os
import runpy
import traceback
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from jtrain.config import trust
from jtrain.config.files import find_config, find_run, shipped_configs
from jtrain.config.recipe_keys import recipe_keys
from jtrain.config.resolved import ResolvedConfig
from jtrain.config.yaml_files import translate_yaml
from jtrain.contract.registry import find_recipe, name_recipe
from jtrain.data.formats import hub, records
from jtrain.errors import InputError, nearest
from jtrain.schema.core import START_KEYS
from jtrain.schema.keys import ARGUMENTS, Key, Role, flatten
from jtrain.schema.types import as_json, base_types, check_value
from jtrain.storage import pretrained
from jtrain.storage.run_folder import RunFolder, StoredConfig
from jtrain.system_text import as_system_path
from jtrain.user_code import CONFIG_MODULE

ConfigLike: TypeAlias = ConfigDict | Mapping[str, Any] | str | os.PathLike[str]

BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def default_config(recipe: str | type) -> ConfigDict:
    """Return a config with every key at its default, for a config file to change.

    Args:
        recipe: A built-in recipe's name, such as "ocr". Or your own: its class, or its path as "package.module:Class".

    Example:
        >>> config = jtrain.default_config("ocr")
        >>> config.steps = 5000
    """
    keys = recipe_keys(recipe := name_recipe(recipe))
    defaults = {name: as_json(key.default) for name, key in keys.items()}
    return ResolvedConfig(keys, defaults | {"recipe": recipe}).to_config_dict()


def get_config(
    config: ConfigLike, overrides: Mapping[str, Any] | None = None, *, trust_code: bool = False
) -> ConfigDict:
    """Return a complete config, with each value checked against its key's type and range.

    Args:
        config: A shipped config's name, the path of a .py or .yml file, a run folder or its config.json, or a config
            as a `ConfigDict` or a nested dict.
        overrides: Changes by dotted key. A value given as text is parsed as on the command line.
        trust_code: Let a run's or an export's config import any code, even what came with it.

    Raises:
        InputError: A key does not exist, or a value is not allowed.

    Example:
        >>> jtrain.get_config("ocr", {"steps": 2000, "eval_every": "1 epoch"}).steps
        2000
    """
    with trust.trusting(trust_code):
        return resolve_config(config, overrides).to_config_dict()


def resolve_config(config: ConfigLike | ResolvedConfig, overrides: Mapping[str, Any] | None = None) -> ResolvedConfig:
    """Do the work of `get_config`, and return the form that the core uses."""
    if isinstance(config, ResolvedConfig) and not overrides:
        return config
    overrides = dict(overrides or {})
    if isinstance(config, str | os.PathLike):
        config = _read_config(os.fspath(config), overrides)
    given = dict(config.values) if isinstance(config, ResolvedConfig) else flatten(config)
    if not isinstance(recipe := name_recipe(overrides.get("recipe", given.get("recipe"))), str):
        raise InputError("The config names no recipe. Begin it with jtrain.default_config(RECIPE).")
    if isinstance(config, StoredConfig) and "recipe" not in overrides:
        trust.check_module(recipe, config, overrides)
    keys = recipe_keys(recipe)
    if isinstance(config, StoredConfig):
        given = _saved_values(given, keys)
    arguments = {name: overrides.pop(name) for name in [*overrides] if name.startswith(f"{ARGUMENTS}.")}
    for name in given | overrides:
        if name not in keys:
            raise InputError(f"The config has no key {name}. The nearest is {_nearest_key(name, keys)}.")
    overrides = {name: _parse(value, base_types(keys[name].hint)) for name, value in overrides.items()}
    given |= with_rivals_unset(overrides) | {"recipe": None}
    for name, value in arguments.items():
        earlier = check_value(ARGUMENTS, as_json(given.get(ARGUMENTS)), keys[ARGUMENTS].hint) or {}
        given[ARGUMENTS] = earlier | {name.removeprefix(f"{ARGUMENTS}."): _parse_untyped(value)}
    values = {}
    for name, key in keys.items():
        value, is_path = as_json(given.get(name, key.default)), Role.PATH in key.role
        if is_path and base_types(key.hint) == {tuple} and not isinstance(value, list):
            value = [] if value in (None, "") else [value]
        value = check_value(name, value, key.hint)
        is_on_hub = name == "init_from" and hub.is_repo_id(value) and find_recipe(recipe).starts_from_backbones
        is_start = (name in START_KEYS or Role.WARM_START in key.role) and not pretrained.is_named(value)
        values[name] = _absolute(value) if is_path or (is_start and not is_on_hub) else value
    if isinstance(config, StoredConfig):
        for function in _named_functions(values, keys, overrides):
            trust.check_function(function, config, overrides)
    return ResolvedConfig(keys, values | {"recipe": recipe})


def with_rivals_unset(changes: dict[str, Any]) -> dict[str, Any]:
    """Return some changes to a config, and None for each other key that would keep one of them from taking effect."""
    if changes.get("steps") is not None or changes.get("epochs") is not None:
        changes = {"steps": None, "epochs": None} | changes
    if "batch_size" in changes:
        changes = {"per_device_batch_size": None} | changes
    return changes


def require_exports_data(source: ConfigLike | ResolvedConfig, config: ConfigLike | ResolvedConfig) -> None:
    """Refuse a `config` that was read from an export, if demo data would stand in for the data that was left out."""
    export = find_run(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
    if export is None:
        return
    resolved = resolve_config(config)
    left_out = RunFolder(export).read_record().left_out
    flags = [f"--config.{name}" for name in resolved.with_role(Role.TRAINING_DATA) if name in left_out]
    if flags and not resolved.training_paths:
        raise InputError(
            f"{export} is an export, which stores no paths. Name the data with {' and '.join(flags)}. "
            f"It has left out: {', '.join(left_out)}."
        )


def _saved_values(stored: Mapping[str, Any], keys: Mapping[str, Key]) -> dict[str, Any]:
    """Leave out the keys that describe one launch, such as where to write and which host to connect to."""
    ignored = {name for name, key in keys.items() if Role.NOT_SAVED in key.role}
    return {name: value for name, value in stored.items() if name not in ignored}


def _named_functions(values: Mapping[str, Any], keys: Mapping[str, Key], overrides: Mapping[str, Any]) -> list[str]:
    """Return the import paths of functions in a config, but for those that the user has given."""
    own = {name: value for name, value in values.items() if name not in overrides}
    names = [own.get("optimizer.name")]
    names += [group.get("name") for group in own.get("optimizer.groups", ())]
    for name, value in own.items():
        if Role.IMPORTED in keys[name].role:
            names += value if isinstance(value, list) else [value]
    return [name for name in names if name and trust.is_import_path(name)]


def _read_config(name: str, overrides: Mapping[str, Any]) -> ConfigDict | Mapping[str, Any]:
    if run := name if pretrained.is_named(name) else find_run(name):
        return RunFolder.for_reading(run).read_record().config
    if name.lower().endswith((".yml", ".yaml")):
        return translate_yaml(name, overrides)
    if (file := find_config(name)) is None:
        raise InputError(
            f"There is no config {name}. The nearest is {nearest(Path(name).stem, shipped_configs())}. "
            "Give a .py or .yml file's path, a run folder, or a name from `jtrain list`."
        )
    try:
        make = runpy.run_path(os.fspath(file), run_name=CONFIG_MODULE).get("get_config")
        config = make() if callable(make) else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        raise InputError(f"{file}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from error
    if not isinstance(config, ConfigDict | Mapping):
        raise InputError(f"{file} must be a Python file with a get_config() that returns the config.")
    return config


def _parse(value: Any, allowed: set[Any]) -> Any:
    """Read a value from the command line as one of the `allowed` types. What does not parse is refused later."""
    if not isinstance(value, str):
        return value
    if types.NoneType in allowed and value in ("None", ""):
        return None
    if bool in allowed:
        return BOOLEANS.get(value.lower(), value)
    is_list = tuple in allowed and value.startswith(("[", "(")) and not os.path.exists(value)
    if str not in allowed or int in allowed or is_list:
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(value)
    return value


def _parse_untyped(value: Any) -> Any:
    """Read a value from the command line as Python would. As text, `false` would count as true."""
    return _parse({"true": True, "false": False}.get(value, value) if isinstance(value, str) else value, set())


def _nearest_key(name: str, known: Iterable[str]) -> str:
    # Prefer keys with the same last part. Otherwise `learning_rate` might not find `optimizer.learning_rate`.
    same_ending = [key for key in known if key.rpartition(".")[2] == name.rpartition(".")[2]]
    return nearest(name, same_ending or known)


def _absolute(path: Any) -> Any:
    """Make a path, or a list of paths, mean the same from any working directory."""
    if isinstance(path, list):
        return [_absolute(item) for item in path]
    if not isinstance(path, str) or "://" in path:
        return path
    path = as_system_path(path)
    if path.startswith(records.PREFIX):
        name, split = records.parse_address(path)
        is_folder = os.path.isdir(os.path.expanduser(name))
        return f"{records.PREFIX}{_absolute(name)}:{split}" if is_folder else path
    return os.path.abspath(os.path.expanduser(path))
