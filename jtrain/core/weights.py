"""Weights by name: in files, from PyTorch, and from one model to another."""

import collections
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax import traverse_util

from jtrain.core import contract
from jtrain.core.recipe import Recipe, Variables, Weights
from jtrain.data.vocabulary import RESERVED, Vocabulary
from jtrain.errors import InputError, name_extra

logger = logging.getLogger(__name__)

_STATE_KEYS = ("state_dict", "model_state", "model")


def by_path(variables: Variables) -> dict[str, Any]:
    return traverse_util.flatten_dict(variables, sep="/")


def as_variables(weights: Mapping[str, Any]) -> Variables:
    return traverse_util.unflatten_dict(dict(weights), sep="/")


def init_key(seed: Any) -> jax.Array:
    # XLA's own generator compiles several times faster than a Threefry call for each weight.
    return jax.random.key(seed, impl="rbg")


def variable_shapes(recipe: Recipe) -> Variables:
    contract.check_variables(recipe, shapes := jax.eval_shape(recipe.init, init_key(0)))
    return shapes


def summarise(params: Variables, frozen: frozenset[str]) -> str:
    sizes = {path: math.prod(weight.shape) for path, weight in by_path(params).items()}
    parts = collections.Counter[str]()
    for path, size in sizes.items():
        parts[path.partition("/")[0]] += size
    listed = ", ".join(f"{name} {size:,}" for name, size in parts.most_common(8))
    return f"{parts.total():,} weights ({listed})" + f", {sum(sizes[path] for path in frozen):,} frozen" * bool(frozen)


def to_safetensors(weights: Weights) -> bytes:
    # safetensors writes an array's memory as it lies, so a transposed view must be copied first.
    return safetensors.numpy.save({path: np.asarray(weight, order="C") for path, weight in weights.items()})


def read_safetensors(file: epath.Path) -> Weights:
    try:
        return safetensors.numpy.load(file.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{file} cannot be read as safetensors: {error}") from None
    except KeyError as error:
        raise InputError(f"{file} holds tensors of type {error}, which NumPy lacks. Save them as float32.") from None


class Original(NamedTuple):
    tensors: Weights
    notes: dict[str, Any]
    """The rest of a checkpoint, such as its vocabulary."""


def read_pytorch(path: str) -> Original:
    """Read a state dict, bare or inside a checkpoint, from a .safetensors file or one that `torch.save` wrote."""
    if not Path(path).is_file():
        raise InputError(f"{path}: there is no such file.")
    is_safetensors = path.endswith(".safetensors")
    tensors, notes = (read_safetensors(epath.Path(path)), {}) if is_safetensors else _load_with_torch(path)
    return Original({name.removeprefix("module."): tensor for name, tensor in tensors.items()}, notes)


def _load_with_torch(path: str) -> tuple[Weights, dict[str, Any]]:
    try:
        import torch
    except ImportError:
        raise InputError(f"Reading {path} needs {name_extra('torch')}") from None
    try:
        with torch.serialization.safe_globals(_numpy_numbers()):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler fails in as many ways as a file can be wrong.
        raise InputError(
            f"{path} cannot be read as PyTorch weights ({type(error).__name__}): it is damaged, or holds objects "
            "other than tensors, which jtrain never unpickles. Save model.state_dict() alone."
        ) from error

    def is_state(entry: Any) -> bool:
        return isinstance(entry, dict) and bool(entry) and all(map(torch.is_tensor, entry.values()))

    entries = content if isinstance(content, dict) else {}
    # A checkpoint of several networks has a NAME_state for each.
    keys = [key for key in _STATE_KEYS if key in entries][:1] or [key for key in entries if str(key).endswith("_state")]
    if not (states := [entries] if is_state(entries) else [entries[key] for key in keys if is_state(entries[key])]):
        raise InputError(f"{path} holds no state dict. Save model.state_dict(), bare or under the key 'state_dict'.")
    tensors = {name: tensor.detach().float().numpy() for state in states for name, tensor in state.items()}
    return tensors, {key: entry for key, entry in entries.items() if key not in keys and key not in tensors}


def _numpy_numbers() -> list[Any]:
    """What unpickles a plain NumPy number, such as the metric in a checkpoint. NumPy 1 had another name for it."""
    rebuild = np.float64(0).__reduce__()[0]
    kinds = [type(np.dtype(name)) for name in ("float64", "float32", "int64", "int32", "bool")]
    return [rebuild, (rebuild, "numpy.core.multiarray.scalar"), np.dtype, *kinds]


def check_fit(found: Mapping[str, Any], expected: Mapping[str, Any], source: object, remedy: str) -> None:
    """Raise an error that lists every way in which the shapes `found` are not those `expected`."""
    faults = [
        *(
            f"{name} is {list(found[name].shape)}, but the model's is {list(expected[name].shape)}"
            for name in expected
            if name in found and tuple(found[name].shape) != tuple(expected[name].shape)
        ),
        *(f"{name} is missing" for name in expected if name not in found),
        *(f"{name} is not in the model" for name in found if name not in expected),
    ]
    if faults:
        raise InputError(f"{source} does not fit the model:\n  {_first_few(faults, 10, chr(10) + '  ')}\n{remedy}")


def warm_start(fresh: Weights, given: Weights, source: str) -> Weights:
    """Take each weight of `given` whose path and shape fit, and say what was left."""
    taken = {
        path: given[path].astype(weight.dtype)
        for path, weight in fresh.items()
        if path in given and given[path].shape == weight.shape
    }
    if not taken:
        raise InputError(f"init_from: none of the weights in {source} fits this model. Use the config that made them.")
    logger.info("Starting from %s: took %d of %d tensors.", source, len(taken), len(fresh))
    if left := [path for path in fresh if path not in taken]:
        logger.warning("These start fresh, since %s lacks them or has another shape: %s", source, _first_few(left))
    if unused := [path for path in given if path not in fresh]:
        logger.warning("These are not in this model, and were left out: %s", _first_few(unused))
    return fresh | taken


def move_token_rows(
    weights: Weights, fresh: Weights, axes: Mapping[str, int], old: Vocabulary, new: Vocabulary
) -> Weights:
    """Move each token's rows, along the given axis of each path, to its new id. New tokens keep those of `fresh`."""
    shared = sorted(set(old.tokens) & set(new.tokens))
    old_ids, new_ids = ([*range(RESERVED), *vocabulary.encode(shared)] for vocabulary in (old, new))
    moved = dict(weights)
    for path, axis in axes.items():
        if path not in weights or path not in fresh:
            continue
        given, rows = np.moveaxis(weights[path], axis, 0), np.moveaxis(fresh[path], axis, 0).copy()
        if given.shape[1:] == rows.shape[1:]:
            rows[new_ids] = given[old_ids]
            moved[path] = np.moveaxis(rows, 0, axis)
    return moved


def _first_few(items: Iterable[str], most: int = 5, separator: str = ", ") -> str:
    listed = list(items)
    return separator.join(listed[:most] + [f"and {len(listed) - most} more"] * (len(listed) > most))
