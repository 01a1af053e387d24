"""Declaring config keys.

A `Section` is a frozen dataclass. Each field declares one key: its type and range, its default and, in the docstring
below it, its meaning. A field whose type is another section nests it:

    class DecodeConfig(Section):
        role = IN_EVAL

        beam: Annotated[int, between(1, 64)] = 1
        '''The beam width. 1 is greedy decoding.'''
"""

import ast
import dataclasses
import enum
import functools
import inspect
import itertools
import textwrap
import typing
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from ml_collections import ConfigDict

from jtrain.errors import InputError
from jtrain.schema.types import is_key_type

ARGUMENTS = "optimizer.arguments"
"""The one key whose value is a dict, with names that no schema declares."""


class Role(enum.Flag):
    """How the core treats a key. Put a role in the key's `Annotated` type, or in `role` for a whole section.

    A key with no role is set when a run starts, and stays as it is.
    """

    ON_RESUME = enum.auto()
    """It may change when a run is resumed."""
    IN_EVAL = enum.auto()
    """It may change in `eval`, `predict` and `export`."""
    FIXED = enum.auto()
    """The parameters depend on it, so it may not change in `eval` even though the rest of its section may."""
    PATH = enum.auto()
    """It names data. It is saved as an absolute path. On resume it may change, provided that the content does not."""
    TRAINING_DATA = enum.auto()
    """It is a path to train on. A recipe uses its demo data when no such key is set."""
    WARM_START = enum.auto()
    """It names a run that one part of the model starts from. It is saved as an absolute path."""
    NOT_SAVED = enum.auto()
    """It describes one launch, and is left out of config.json. If somebody has put it there, it is ignored."""
    FILE = enum.auto()
    """It may name a file that is not the data, such as word vectors. An export leaves out that file's folders."""
    IMPORTED = enum.auto()
    """It may be the import path of a function, which a stored config may not choose freely."""


ON_RESUME = Role.ON_RESUME
"""The key may change when a run is resumed. A role goes in the key's `Annotated` type, or in its section's `role`."""
IN_EVAL = Role.IN_EVAL
"""The key may change in `eval`, `predict` and `export`."""
FIXED = Role.FIXED
"""The key may not change in `eval`, even though its section's `role` is `IN_EVAL`."""
ANY_TIME = ON_RESUME | IN_EVAL
"""The key may change both on resume and in `eval`."""
DATA_PATH = Role.PATH | ON_RESUME
TRAINING_PATH = DATA_PATH | Role.TRAINING_DATA

DataPath = Annotated[str | None, DATA_PATH]
"""A path of data. It is saved as absolute, and left out of exports. On resume it may change, but not its content."""
TrainingPath = Annotated[str | None, TRAINING_PATH]
"""A `DataPath` to train on. A recipe uses its demo data when no such key is set."""
FileName = Annotated[str | None, Role.FILE]
OutputPath = Annotated[str | None, IN_EVAL | Role.NOT_SAVED]
"""Where a command writes. It is not saved, since the maker of a run must not choose that for whoever opens it."""


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
class Section:
    """A group of keys. Subclasses become frozen dataclasses, so a Flax module can hold one as a field.

    Example:
        >>> class Decode(jtrain.Section):
        ...     role = jtrain.schema.IN_EVAL
        ...     beam: jtrain.schema.Count = 1
        ...     "The beam width, which `jtrain show` prints beside the value."
        >>> Decode(beam=5)
        Decode(beam=5)
    """

    role: ClassVar[Role] = Role(0)

    def __init_subclass__(cls) -> None:
        for name, value in vars(cls).items():
            _check_declaration(cls, name, value)
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


def _check_declaration(section: type, name: str, value: Any) -> None:
    """Refuse a line of a section's body that looks like a key, but would have no effect or cannot be one."""
    where = f"{section.__name__}.{name}"
    is_annotated = name in inspect.get_annotations(section)
    if isinstance(value, Section):
        raise InputError(f"{where} is a section, and takes no value. Its keys' defaults belong in its class.")
    if name.startswith("_") or name in ("role", "defaults"):
        return
    if not is_annotated and isinstance(value, bool | int | float | str | tuple | list | None):
        raise InputError(
            f"{where} has no type, so it is no key. Write `{name}: TYPE = {value!r}`. To change only the default of "
            "a key that exists, put it in the recipe's `defaults`."
        )


SectionT = TypeVar("SectionT", bound=Section)


@dataclasses.dataclass(frozen=True)
class Key:
    """All that is declared about one key."""

    hint: Any
    default: Any
    role: Role
    declaration: tuple[type[Section], str] | None = None
    """The section and field. A key from a recipe's `defaults` has none."""

    @property
    def on_resume(self) -> bool:
        return ON_RESUME in self.role

    @property
    def in_eval(self) -> bool:
        return IN_EVAL in self.role and FIXED not in self.role

    @property
    def meaning(self) -> str:
        """The field's docstring, on one line."""
        if self.declaration is None:
            return ""
        section, field = self.declaration
        docstrings = (_field_docstrings(base).get(field) for base in section.__mro__[:-1])
        return " ".join(next(filter(None, docstrings), "").split())


def declared_keys(section: type[Section]) -> Mapping[str, Key]:
    """Return a section's keys and those of its subsections, by dotted name."""
    keys: dict[str, Key] = {}
    for name, hint, default in _fields(section):
        if _is_section(hint):
            keys |= {f"{name}.{below}": key for below, key in declared_keys(hint).items()}
        else:
            role = functools.reduce(Role.__or__, _roles(hint), section.role)
            keys[name] = Key(hint, default, role, (section, name))
    return keys


def build_section(section: type[SectionT], values: Mapping[str, Any], prefix: str = "") -> SectionT:
    """Fill a section from checked values under dotted names."""
    fields = {}
    for name, hint, default in _fields(section):
        if _is_section(hint):
            fields[name] = build_section(hint, values, f"{prefix}{name}.")
        else:
            fields[name] = as_tuples(values.get(prefix + name, default))
    return section(**fields)


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return a nested config's values under dotted names."""
    flat: dict[str, Any] = {}
    nested = config.to_dict() if isinstance(config, ConfigDict) else config
    for name, value in nested.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key != ARGUMENTS:
            flat |= flatten(value, f"{key}.")
        else:
            flat[key] = value
    return flat


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `flatten`. Flax has both functions, but importing it imports JAX, which checking a config does not need."""
    nested: dict[str, Any] = {}
    for name, value in values.items():
        *sections, last = name.split(".")
        inner = nested
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[last] = value
    return nested


def as_tuples(value: Any) -> Any:
    """Turn nested lists into tuples, so that a section can be hashed."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def _fields(section: Any) -> list[tuple[str, Any, Any]]:
    """Return each field's name, type and default. The types are text under `from __future__ import annotations`."""
    hints = typing.get_type_hints(section, include_extras=True)
    fields = []
    for field in dataclasses.fields(section):
        if field.default is dataclasses.MISSING and not _is_section(hints[field.name]):
            raise InputError(f"The key {section.__name__}.{field.name} needs a default. None makes it optional.")
        if not (_is_section(hints[field.name]) or is_key_type(hints[field.name])):
            raise InputError(
                f"The key {section.__name__}.{field.name} has a type that a config cannot hold. Use bool, int, float, "
                "str, a Literal, a tuple such as tuple[int, ...], or a union of these and None."
            )
        fields.append((field.name, hints[field.name], field.default))
    return fields


def _roles(hint: Any) -> list[Role]:
    """Find the roles in a type, even if it is made optional, as in `DataPath | None`."""
    if isinstance(hint, Role):
        return [hint]
    if typing.get_origin(hint) in (Annotated, typing.Union):
        return [role for part in typing.get_args(hint) for role in _roles(part)]
    return []


def _is_section(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Section)


@functools.cache
def _field_docstrings(section: type) -> dict[str, str]:
    """Python does not keep the docstrings of fields, so they are read from the source."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(section))).body[0]
    except (OSError, TypeError):  # A class from a notebook has no file.
        return {}
    return {
        ast.unparse(field.target): ast.literal_eval(after.value)
        for field, after in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }
