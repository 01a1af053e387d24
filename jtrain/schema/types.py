"""The types that a config key may have, and how a value is checked against one.

A key's type is an ordinary annotation: `bool`, `int`, `float`, `str`, a `Literal`, a tuple of these, or a union with
None. `Annotated` adds a range, as in `Annotated[int, between(1, 64)]`. Users write lists where the type has tuples.
"""

import contextlib
import dataclasses
import json
import math
import os
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from ml_collections import ConfigDict

from jtrain.errors import InputError

_NAMES = {
    bool: "True or False",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    dict: "a dict of plain values",
}


@dataclasses.dataclass(frozen=True)
class Rule:
    """A test that a value of the right type must pass. `expectation` completes "It must be ...".

    Example:
        >>> from typing import Annotated
        >>> Odd = Annotated[int, jtrain.schema.Rule(lambda value: value % 2 == 1, "odd")]
    """

    holds: Callable[[Any], bool]
    expectation: str


def at_least(least: float) -> Rule:
    """Return the rule of a lower bound.

    Example:
        >>> jtrain.schema.at_least(2).holds(1)
        False
    """
    return Rule(lambda value: value >= least, f"{least} or more")


def between(least: float, most: float) -> Rule:
    """Return the rule of a range, which includes both ends.

    Example:
        >>> jtrain.schema.between(1, 64).expectation
        'from 1 to 64'
    """
    return Rule(lambda value: least <= value <= most, f"from {least} to {most}")


Count = Annotated[int, at_least(1)]
"""An integer of 1 or more."""
NonNegativeInt = Annotated[int, at_least(0)]
"""An integer of 0 or more."""
NonNegative = Annotated[float, at_least(0)]
"""A number of 0 or more."""
Positive = Annotated[float, Rule(lambda value: value > 0, "above 0")]
"""A number above 0."""
Probability = Annotated[float, between(0, 1)]
"""A number from 0 to 1."""
Fraction = Annotated[float, Rule(lambda value: 0 <= value < 1, "0 or more and under 1")]
"""A number of 0 or more and under 1, such as a dropout rate."""
Seed = Annotated[int, between(0, 2**32 - 1)]


def check_value(name: str, value: Any, hint: Any) -> Any:
    """Return `value` as config.json holds it, or raise an `InputError` that says what `name` must be."""
    try:
        return _convert(value, hint)
    except ValueError:
        raise InputError(f"{name} is {value!r}, but must be {describe_type(hint)}.") from None


def as_json(value: Any) -> Any:
    """Turn the tuples, paths and NumPy numbers that a config file may hold into JSON's types."""
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, dict | ConfigDict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def describe_type(hint: Any) -> str:
    """Say in words which values are allowed, as in "a whole number, 1 or more"."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return ", ".join([describe_type(arguments[0]), *(x.expectation for x in arguments if isinstance(x, Rule))])
    if origin in (typing.Union, types.UnionType):
        return " or ".join(describe_type(member) for member in arguments if member is not types.NoneType)
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin is list:
        return f"a list (each {describe_type(arguments[0])})"
    if origin is tuple:
        if arguments[-1] is not ... and len(set(arguments)) > 1:
            return f"[{'; '.join(map(describe_type, arguments))}]"
        length = "" if arguments[-1] is ... else f" of {len(arguments)}"
        return "a list" if arguments[0] is Any else f"a list{length} (each {describe_type(arguments[0])})"
    return _NAMES.get(origin or hint, "anything")


def base_types(hint: Any) -> set[Any]:
    """Return the plain types behind a hint, such as {int, NoneType} for an optional `Count`."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return base_types(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return set().union(*map(base_types, arguments))
    return set(map(type, arguments)) if origin is Literal else {origin or hint}


def is_key_type(hint: Any) -> bool:
    """Tell whether values can be checked against this type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return is_key_type(arguments[0])
    if origin in (typing.Union, types.UnionType, tuple, list):
        return all(is_key_type(part) for part in arguments if part is not ...)
    return origin in (Literal, dict) or hint in (bool, int, float, str, types.NoneType, Any)


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        value = _convert(value, arguments[0])
        if value is None or all(x.holds(value) for x in arguments if isinstance(x, Rule)):
            return value
    elif origin in (typing.Union, types.UnionType):
        for member in arguments:
            with contextlib.suppress(ValueError):
                return _convert(value, member)
    elif origin is Literal:
        return arguments[arguments.index(value)]
    elif origin in (tuple, list) and isinstance(value, list | tuple):
        hints = arguments[:1] * len(value) if origin is list or arguments[-1] is ... else arguments
        return [_convert(item, own) for item, own in zip(value, hints, strict=True)]
    elif hint is float and type(value) in (int, float):
        if math.isfinite(value):
            return float(value)
    elif hint is int and type(value) is float and value.is_integer():
        return int(value)
    elif origin is dict and type(value) is dict:
        with contextlib.suppress(TypeError):
            return json.loads(json.dumps(value))
    elif hint is Any or type(value) is (origin or hint):
        return value
    raise ValueError(value)
