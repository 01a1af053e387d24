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
from jax import Array
from jaxtyping import Float

from jtrain.errors import InputError, nearest
from jtrain.schema.core import OptimizerConfig
from jtrain.training.schedules import STRETCHED_TO_RUN, Scalar, build_beta1_cycle, build_schedule

Params = Mapping[str, Any]

_REST = "rest"
_SMALL_ARRAY = 1024
_ADAM_RMS = 0.2
"""The usual root mean square of Adam's updates (Liu et al., 2025)."""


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


def build_optimizer(config: OptimizerConfig, params: Params, steps: int, frozen: Collection[str] = ()) -> Optimizer:
    """Build the optimiser for parameters shaped like `params`, with schedules that last `steps` updates.

    The parameters at the paths `frozen` are not trained, whatever their group.
    """
    declared = {f"group_{index}": group for index, group in enumerate(config.groups)}
    settings = {_REST: config} | {name: config.for_group(group) for name, group in declared.items()}
    groups = _assign(traverse_util.flatten_dict(params, sep="/"), declared)
    frozen = frozenset(path for path, name in groups.items() if declared.get(name, {}).get("frozen") or path in frozen)
    groups = {path: name for path, name in groups.items() if path not in frozen}
    if not groups:
        raise InputError("optimizer.groups freezes every parameter, so there is nothing to train.")
    used = {name: keys for name, keys in settings.items() if name in groups.values()}

    # A group with a `clip_norm` of its own is clipped alone. All other parameters share one norm.
    clipped_with = {path: name if "clip_norm" in declared.get(name, {}) else _REST for path, name in groups.items()}
    clips = {name: _clip(settings[name].clip_norm) for name in sorted(set(clipped_with.values()))}

    def schedule(given: Hyperparameters, group: str = next(iter(used))) -> optax.Schedule:
        return build_schedule(used[group], given.learning_rates[group], given.steps)

    def transformation(given: Hyperparameters) -> optax.GradientTransformation:
        rules = {x: _update_rule(used[x], schedule(given, x), given.weight_decays[x], given.steps) for x in used}
        return optax.named_chain(
            ("clip", optax.partition(clips, traverse_util.unflatten_dict(clipped_with, sep="/"))),
            ("update", optax.partition(rules, traverse_util.unflatten_dict(groups, sep="/"))),
        )

    hyperparameters = Hyperparameters(
        np.float32(steps),
        {name: np.float32(keys.learning_rate) for name, keys in used.items()},
        {name: np.float32(keys.weight_decay) for name, keys in used.items()},
    )
    transformation(hyperparameters)  # This raises if keys contradict each other.
    depends_on_length = any(keys.schedule in STRETCHED_TO_RUN for keys in used.values())
    return Optimizer(transformation, schedule, hyperparameters, frozen, depends_on_length, config.accumulate)


def global_norm(tree: Any) -> Float[Array, ""]:
    """Return the norm of all arrays together. Small ones are joined first, since each shape is a kernel to compile."""
    arrays = jax.tree.leaves(tree)
    if any(jax.typeof(x).sharding.mesh.size > 1 for x in arrays):  # XLA would shard the joined array, and gather it.
        return optax.tree.norm(tree)
    small, large = [x.ravel() for x in arrays if x.size < _SMALL_ARRAY], [x for x in arrays if x.size >= _SMALL_ARRAY]
    joined = [jnp.concatenate(small)] if small else []
    return jnp.sqrt(jnp.stack([jnp.square(x).sum() for x in (*joined, *large)]).sum())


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


def _clip(norm: float | None) -> optax.GradientTransformation:
    """Optax's `clip_by_global_norm`, but the compiler finds that the step has computed this norm already."""
    if norm is None:
        return optax.identity()
    return optax.stateless(lambda tree, _: optax.tree.scale(norm / jnp.maximum(global_norm(tree), norm), tree))


def _update_rule(
    settings: OptimizerConfig, schedule: optax.Schedule, weight_decay: Any, steps: Scalar
) -> optax.GradientTransformation:
    decay = ("decay", optax.add_decayed_weights(weight_decay))
    rate = ("rate", optax.scale_by_learning_rate(schedule))
    scale_by_adam: Any = optax.scale_by_adam
    beta1: Any = settings.beta1
    if settings.peak_beta1 is not None:
        scale_by_adam, beta1 = optax.inject_hyperparams(scale_by_adam), build_beta1_cycle(settings, steps)
    if settings.name != "sgd":
        adam = ("adam", scale_by_adam(beta1, settings.beta2, settings.epsilon))
        if settings.name == "muon":
            return optax.named_chain(("muon", _scale_by_muon(settings.beta1, others=adam[1])), decay, rate)
        return optax.named_chain(*((decay, adam) if settings.name == "adam" else (adam, decay)), rate)
    if not settings.momentum:
        return optax.named_chain(decay, rate)
    # As in PyTorch, the first gradient enters the momentum undamped.
    dampen = optax.scale_by_schedule(lambda count: jnp.where(count == 0, 1, 1 - settings.dampening))
    return optax.named_chain(decay, ("dampen", dampen), ("momentum", optax.trace(settings.momentum)), rate)


def _scale_by_muon(momentum: float, others: optax.GradientTransformation) -> optax.GradientTransformation:
    """Orthogonalise each kernel's update, and scale it to the size of Adam's, so that both take one learning rate."""

    def axes(x: Array) -> optax.contrib.MuonDimensionNumbers:
        return optax.contrib.MuonDimensionNumbers(tuple(range(x.ndim - 1)), x.ndim - 1)

    def rescale(x: Array) -> Array:
        return x * _ADAM_RMS * max(x.size // x.shape[-1], x.shape[-1]) ** 0.5

    def choose_rule(path: jax.tree_util.KeyPath, x: Array) -> str:
        return "kernels" if x.ndim > 1 and jax.tree_util.keystr(path[-1:], simple=True) == "kernel" else "others"

    muon = optax.contrib.scale_by_muon(beta=momentum, weight_dimension_numbers=functools.partial(jax.tree.map, axes))
    rules = {"kernels": optax.chain(muon, optax.stateless_with_tree_map(lambda x, _: rescale(x))), "others": others}
    return optax.partition(rules, functools.partial(jax.tree.map_with_path, choose_rule))
