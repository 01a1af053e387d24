"""The Optax optimiser that a config describes."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from flax import traverse_util
from ml_collections import ConfigDict

from jtrain.core.config import check_rules, checked_value
from jtrain.core.defaults import DEFAULTS, RULES
from jtrain.core.schedules import STRETCHED_TO_RUN, build_beta1_cycle, build_schedule
from jtrain.errors import InputError, nearest

Params = Mapping[str, Any]

_REST = "rest"
_GROUP_KEYS = {"match": "", "frozen": False} | {
    key: default for key, default in DEFAULTS["optimizer"].items() if key not in ("accumulate", "groups")
}


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """A transformation of the trainable weights. Frozen ones get no gradient, moments or decay."""

    tx: optax.GradientTransformation
    frozen: frozenset[str]
    schedule: optax.Schedule
    """The rate that is logged: that of the weights in no group or, if there are none, of the first group."""
    depends_on_length: bool
    accumulate: int
    steps: int

    def trainable(self, params: Params) -> Params:
        flat = traverse_util.flatten_dict(params, sep="/")
        return traverse_util.unflatten_dict({path: flat[path] for path in flat if path not in self.frozen}, sep="/")

    def merge(self, params: Params, trainable: Params) -> Params:
        return traverse_util.unflatten_dict(traverse_util.flatten_dict(params) | traverse_util.flatten_dict(trainable))


def build_optimizer(config: ConfigDict, params: Params, steps: int, held: Collection[str] = ()) -> Optimizer:
    """Build from `config.optimizer`, for weights shaped like `params` and schedules of `steps` updates.

    The weights at the paths `held` are frozen, whatever their group.
    """
    base = config.to_dict() | {"frozen": False}
    own = {f"group_{index}": _checked_group(group) for index, group in enumerate(config.groups)}
    groups = _assign(traverse_util.flatten_dict(params, sep="/"), own)
    settings = {name: base | own.get(name, {}) for name in (_REST, *own)}
    frozen = frozenset(path for path, name in groups.items() if settings[name]["frozen"] or path in held)
    groups = {path: name for path, name in groups.items() if path not in frozen}
    if not groups:
        raise InputError("optimizer.groups freezes every weight, so there is nothing to train.")
    settings = {name: keys for name, keys in settings.items() if name in groups.values()}
    schedules = {name: build_schedule(keys, steps) for name, keys in settings.items()}

    # A group with a `clip_norm` of its own is clipped alone. All other weights share one norm.
    clipped_with = {path: name if "clip_norm" in own.get(name, {}) else _REST for path, name in groups.items()}
    clips = {name: _clip((base | own.get(name, {}))["clip_norm"]) for name in sorted(set(clipped_with.values()))}
    rules = {name: _update_rule(keys, schedules[name], steps) for name, keys in settings.items()}
    tx = optax.named_chain(
        ("clip", optax.partition(clips, traverse_util.unflatten_dict(clipped_with, sep="/"))),
        ("update", optax.partition(rules, traverse_util.unflatten_dict(groups, sep="/"))),
    )
    depends_on_length = any(keys["schedule"] in STRETCHED_TO_RUN for keys in settings.values())
    return Optimizer(tx, frozen, next(iter(schedules.values())), depends_on_length, config.accumulate, steps)


def _checked_group(group: Any) -> dict[str, Any]:
    if not isinstance(group, dict) or "match" not in group:
        raise InputError(f"optimizer.groups holds {group!r}, but each group is like {{'match': 'REGEX', ...}}.")
    for key in group.keys() - _GROUP_KEYS.keys():
        raise InputError(f"An optimiser group has no key {key}. The nearest is {nearest(key, _GROUP_KEYS)}.")
    group = {key: checked_value(f"A group's {key}", value, _GROUP_KEYS[key]) for key, value in group.items()}
    check_rules({f"optimizer.{key}": value for key, value in group.items()}, RULES)
    try:
        re.compile(group["match"])
    except re.error as error:
        raise InputError(f"The optimiser group {group['match']!r} is not a regular expression: {error}.") from None
    return group


def _assign(paths: Iterable[str], groups: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Put each weight in the first group that matches its path."""
    assigned = {
        path: next((name for name, group in groups.items() if re.search(group["match"], path)), _REST) for path in paths
    }
    for name, group in groups.items():
        if name not in assigned.values():
            raise InputError(
                f"The optimiser group {group['match']!r} matches no weight that is not in an earlier group. "
                f"Paths look like {nearest(group['match'], assigned)}."
            )
    return assigned


def _clip(norm: float | None) -> optax.GradientTransformation:
    return optax.identity() if norm is None else optax.clip_by_global_norm(norm)


def _update_rule(settings: Mapping[str, Any], schedule: optax.Schedule, steps: int) -> optax.GradientTransformation:
    decay = ("decay", optax.add_decayed_weights(settings["weight_decay"]))
    rate = ("rate", optax.scale_by_learning_rate(schedule))
    scale_by_adam, beta1 = optax.scale_by_adam, settings["beta1"]
    if settings["peak_beta1"] is not None:
        scale_by_adam, beta1 = optax.inject_hyperparams(scale_by_adam), build_beta1_cycle(settings, steps)
    if settings["name"] != "sgd":
        adam = ("adam", scale_by_adam(beta1, settings["beta2"], settings["epsilon"]))
        return optax.named_chain(*((decay, adam) if settings["name"] == "adam" else (adam, decay)), rate)
    if not settings["momentum"]:
        return optax.named_chain(decay, rate)
    # As in PyTorch, the first gradient enters the momentum undamped.
    dampen = optax.scale_by_schedule(lambda count: jnp.where(count == 0, 1, 1 - settings["dampening"]))
    return optax.named_chain(decay, ("dampen", dampen), ("momentum", optax.trace(settings["momentum"])), rate)
