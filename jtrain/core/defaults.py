"""The keys that every config has, their defaults, and the values that they may take."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# A type in place of a value marks an optional key, which is None unless set.
DEFAULTS: dict[str, Any] = {
    "recipe": str,
    "seed": 0,
    "steps": int,
    "epochs": int,
    "batch_size": 32,
    "log_every": 50,
    "eval_every": 500,
    "eval_examples": int,
    "init_from": str,
    "precision": "float32",
    "parallel": "jit",
    "shard_weights": False,
    "remat": False,
    "deterministic": False,
    "profile": False,
    "max_skipped": 10,
    "hosts": {"coordinator": str, "count": int, "id": int, "bind": str, "detect": False},
    "data": {"train": str, "valid": str, "root": str, "workers": 0},
    "optimizer": {
        "name": "adamw",
        "learning_rate": 1e-3,
        "accumulate": 1,
        "weight_decay": 0.0,
        "clip_norm": float,
        "beta1": 0.9,
        "beta2": 0.999,
        "epsilon": 1e-8,
        "momentum": 0.0,
        "dampening": 0.0,
        "schedule": "constant",
        "warmup_steps": 0,
        "final_scale": 0.0,
        "decay_factor": 0.1,
        "decay_every": 1000,
        "milestones": [],
        "peak_at": 0.1,
        "peak_beta1": float,
        "groups": [],
    },
    "plateau": {"metric": str, "patience": 2, "factor": 0.1, "threshold": 0.0, "min_scale": 0.0},
    "early_stopping": {"metric": str, "patience": 5, "threshold": 0.0},
    "checkpoint": {"every": 500, "keep": 3, "metric": "loss"},
}

PATH_KEYS = ("data.train", "data.valid", "data.root")

# Below, a name stands for that key and all keys under it.
LAUNCH_KEYS = ("hosts", "profile")
"""These describe one launch, not the run, and are not saved."""

DEVICE_KEYS = (*LAUNCH_KEYS, "precision", "parallel", "shard_weights", "remat", "deterministic", "data.workers")
RESUME_KEYS = (
    *DEVICE_KEYS,
    "steps",
    "epochs",
    "early_stopping",
    "max_skipped",
    "log_every",
    "eval_every",
    "checkpoint",
)
INFERENCE_KEYS = (*DEVICE_KEYS, "data", "decode", "predict", "metrics", "batch_size")


def is_under(key: str, names: tuple[str, ...]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    expectation: str


def at_least(least: float) -> Rule:
    return Rule(lambda value: value >= least, f"{least} or more")


def between(least: float, most: float) -> Rule:
    return Rule(lambda value: least <= value <= most, f"from {least} to {most}")


def one_of(*choices: str) -> Rule:
    return Rule(lambda value: value in choices, "one of " + ", ".join(choices))


def whole_numbers(least: int) -> Rule:
    return Rule(
        lambda values: all(type(value) is int and value >= least for value in values),
        f"a list of whole numbers, each {least} or more",
    )


POSITIVE = Rule(lambda value: value > 0, "above 0")
FRACTION = Rule(lambda value: 0 <= value < 1, "0 or more, and under 1")

RULES: Mapping[str, Rule] = {
    "seed": between(0, 2**32 - 1),
    "steps": at_least(0),
    "epochs": at_least(0),
    "batch_size": at_least(1),
    "log_every": at_least(0),
    "eval_every": at_least(0),
    "eval_examples": at_least(1),
    "precision": one_of("float32", "bfloat16"),
    "parallel": one_of("jit", "pmap"),
    "max_skipped": at_least(1),
    "hosts.count": at_least(1),
    "hosts.id": at_least(0),
    "data.workers": at_least(0),
    "optimizer.name": one_of("adam", "adamw", "sgd"),
    "optimizer.learning_rate": at_least(0),
    "optimizer.accumulate": at_least(1),
    "optimizer.weight_decay": at_least(0),
    "optimizer.clip_norm": POSITIVE,
    "optimizer.beta1": FRACTION,
    "optimizer.beta2": FRACTION,
    "optimizer.epsilon": POSITIVE,
    "optimizer.momentum": FRACTION,
    "optimizer.dampening": FRACTION,
    "optimizer.schedule": one_of(
        "constant", "linear", "cosine", "exponential", "step", "multi_step", "noam", "one_cycle"
    ),
    "optimizer.warmup_steps": at_least(0),
    "optimizer.final_scale": between(0, 1),
    "optimizer.decay_factor": POSITIVE,
    "optimizer.decay_every": at_least(1),
    "optimizer.milestones": whole_numbers(1),
    "optimizer.peak_at": FRACTION,
    "optimizer.peak_beta1": FRACTION,
    "plateau.patience": at_least(0),
    "plateau.factor": between(0, 1),
    "plateau.threshold": at_least(0),
    "plateau.min_scale": between(0, 1),
    "early_stopping.patience": at_least(1),
    "early_stopping.threshold": at_least(0),
    "checkpoint.every": at_least(0),
    "checkpoint.keep": at_least(1),
}
