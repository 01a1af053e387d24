"""The Optax optimiser that a config describes."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from jtrain.errors import InputError, nearest
from jtrain.schema.core import OptimizerConfig
from jtrain.training.optimizers import imported_rules
from jtrain.training.optimizers.grouping import global_norm
from jtrain.training.optimizers.schedules import STRETCHED_TO_RUN, Scalar, build_schedule
from jtrain.training.optimizers.update_rules import build_update_rule, with_savable_state

Params = Mapping[str, Any]

_REST = "rest"


class Hyperparameters(NamedTuple):
    """The numbers that the step takes as arguments, so that a run with others reuses its compiled program."""

    steps: Scalar
    """The updates that the schedules last."""
    learning_rates: dict[str, Scalar]
    """The peak rate of each group."""
    weight_decays: dict[str, Scalar]


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """A transformation of the trainable parameters. Frozen ones get no gradient, moments or decay."""

    transformation: Callable[[Hyperparameters], optax.GradientTransformation]
    schedule: Callable[[Hyperparameters], optax.Schedule]
    """The learning rate that is logged: that of the parameters in no group, or else that of the first group."""
    hyperparameters: Hyperparameters
    """The config's values for them."""
    frozen: frozenset[str]
    depends_on_length: bool
    accumulate: int
    ema_decay: float | None
    origin: int
    """The update at which the schedules begin. It is 0 unless a branch has changed the steps in an epoch."""

    @functools.cached_property
    def tx(self) -> optax.GradientTransformationExtraArgs:
        """The transformation, whose `update` takes `hyperparameters`. They are the config's by default."""

        def update(*arguments: Any, hyperparameters: Hyperparameters = self.hyperparameters) -> Any:
            return self.transformation(hyperparameters).update(*arguments)

        return optax.GradientTransformationExtraArgs(self.transformation(self.hyperparameters).init, cast(Any, update))

    def trainable(self, params: Params) -> Params:
        flat = traverse_util.flatten_dict(params, sep="/")
        return traverse_util.unflatten_dict({path: flat[path] for path in flat if path not in self.frozen}, sep="/")

    def merge(self, params: Params, trainable: Params) -> Params:
        return traverse_util.unflatten_dict(traverse_util.flatten_dict(params) | traverse_util.flatten_dict(trainable))


def build_optimizer(
    config: OptimizerConfig,
    params: Params,
    steps: int,
    frozen: Collection[str] = (),
    own_rule: Callable[[optax.Schedule], optax.GradientTransformation | None] = lambda _: None,
    is_strict: bool = True,
    *,
    in_steps: Callable[[int | str], int] = int,
    origin: int = 0,
    depths: Mapping[str, int] | None = None,
) -> Optimizer:
    """Build the optimiser for parameters shaped like `params`, with schedules that last `steps` updates.

    The parameters at the paths `frozen` are not trained, whatever their group. `own_rule` is the recipe's hook.
    `in_steps` converts the config's durations. The schedules begin at the update `origin`.
    `depths` number each parameter's layer, for `layer_decay`.
    With `is_strict`, an optimiser from elsewhere is refused if it would ignore a part of the config.
    """
    declared = {f"group_{index}": group for index, group in enumerate(config.groups)}
    settings = {_REST: config} | {name: config.for_group(group) for name, group in declared.items()}
    groups = _assign(traverse_util.flatten_dict(params, sep="/"), declared)
    frozen = frozenset(path for path, name in groups.items() if declared.get(name, {}).get("frozen") or path in frozen)
    groups = {path: name for path, name in groups.items() if path not in frozen}
    if not groups:
        raise InputError("optimizer.groups freezes every parameter, so there is nothing to train.")
    used = {name: keys.in_steps(in_steps) for name, keys in settings.items() if name in groups.values()}

    # A group with a `clip_norm` of its own is clipped alone. All other parameters share one norm.
    clipped_with = {path: name if "clip_norm" in declared.get(name, {}) else _REST for path, name in groups.items()}
    clips = {name: _clip(settings[name].clip_norm) for name in sorted(set(clipped_with.values()))}

    def schedule(given: Hyperparameters, group: str = next(iter(used))) -> optax.Schedule:
        return build_schedule(used[group], given.learning_rates[group], given.steps, origin)

    def rule(given: Hyperparameters, group: str) -> optax.GradientTransformation:
        if (own := own_rule(schedule(given, group))) is not None:
            return with_savable_state(own)
        weight_decay = given.weight_decays[group]
        return build_update_rule(used[group], schedule(given, group), weight_decay, given.steps, origin)

    def transformation(given: Hyperparameters) -> optax.GradientTransformation:
        rules = {group: rule(given, group) for group in used}
        stages = [
            ("clip", optax.partition(clips, traverse_util.unflatten_dict(clipped_with, sep="/"))),
            ("update", optax.partition(rules, traverse_util.unflatten_dict(groups, sep="/"))),
        ]
        if config.layer_decay < 1:
            stages.append(("layers", _scale_by_layer(config.layer_decay, depths, groups)))
        return optax.named_chain(*stages)

    hyperparameters = Hyperparameters(
        np.float32(steps),
        {name: np.float32(keys.learning_rate) for name, keys in used.items()},
        {name: np.float32(keys.weight_decay) for name, keys in used.items()},
    )
    transformation(hyperparameters)  # This raises if keys contradict each other.
    has_own_rule = own_rule(schedule(hyperparameters)) is not None
    foreign = ["The recipe's optimiser"] if has_own_rule else [x.name for x in used.values() if x.is_imported]
    optimizer = Optimizer(
        transformation,
        schedule,
        hyperparameters,
        frozen,
        depends_on_length=any(_depends_on_length(settings[name]) for name in used),
        accumulate=config.accumulate,
        ema_decay=config.ema_decay,
        origin=origin,
    )
    if not foreign:
        return optimizer
    trainable, title = optimizer.trainable(params), " or ".join(dict.fromkeys(foreign))
    _try_an_update(optimizer.tx, trainable, title)
    if not is_strict:
        return optimizer
    imported_rules.check_weights_can_be_scored(optimizer.tx, trainable, title)
    if not has_own_rule:
        imported_rules.check_keys_are_used(config, [declared.get(name, {}) for name in used])
        for name, keys in used.items():
            if keys.is_imported:
                imported_rules.check_schedule_is_followed(keys, _part_of(name, groups, trainable))
    return optimizer


def _depends_on_length(settings: OptimizerConfig) -> bool:
    return settings.schedule in STRETCHED_TO_RUN or any("%" in str(duration) for duration in settings.durations)


def _try_an_update(tx: optax.GradientTransformation, params: Params, name: str) -> None:
    """Trace one update, so that a wrong argument is reported before the run begins."""
    try:
        jax.eval_shape(lambda params: tx.update(params, tx.init(params), params), params)
    except Exception as error:
        raise InputError(
            f"{name} cannot make an update from the gradients and the parameters: {type(error).__name__}: {error}"
        ) from error


def _part_of(group: str, groups: Mapping[str, str], params: Params) -> Params:
    """Return the parameters as `optax.partition` gives them to one group's rule."""
    labels = traverse_util.unflatten_dict(groups, sep="/")
    return jax.tree.map(lambda label, x: x if label == group else optax.MaskedNode(), labels, params)


def _assign(paths: Iterable[str], groups: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Put each parameter in the first group that matches its path."""
    assigned = {
        path: next((name for name, group in groups.items() if re.search(group["match"], path)), _REST) for path in paths
    }
    for name, group in groups.items():
        if name not in assigned.values():
            raise InputError(
                f"The optimiser group {group['match']!r} matches no parameter that is not in an earlier group. "
                f"Paths look like {nearest(group['match'], assigned)}."
            )
    return assigned


def _scale_by_layer(
    decay: float, depths: Mapping[str, int] | None, paths: Iterable[str]
) -> optax.GradientTransformation:
    """Scale the updates of the parameters at `paths` by `decay`, once for each layer that follows theirs."""
    if not depths:
        raise InputError("optimizer.layer_decay needs a recipe that numbers its layers. Use optimizer.groups instead.")
    last = max(depths.values())
    factors = traverse_util.unflatten_dict({path: decay ** (last - depths.get(path, last)) for path in paths}, sep="/")
    return optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, factors))


def _clip(norm: float | None) -> optax.GradientTransformation:
    """Optax's `clip_by_global_norm`, but the compiler finds that the step has computed this norm already."""
    if norm is None:
        return optax.identity()
    return optax.stateless(lambda tree, _: optax.tree.scale(norm / jnp.maximum(global_norm(tree), norm), tree))
