"""The classifier's config keys."""

from typing import Any

from ml_collections import ConfigDict

from jtrain.core.config import check_rules, flatten
from jtrain.core.defaults import FRACTION, Rule, at_least, between, one_of
from jtrain.errors import InputError
from jtrain.nn import backbones

DENSE_METRICS = ("auroc_dense", "auprc_dense", "pearson", "spearman")

DEFAULTS: dict[str, Any] = {
    "data": {
        "tasks": [],
        "votes": str,
        "restore_zeros": bool,
        "dense": str,
        "train_where": str,
        "valid_where": str,
        "valid_share": 0.1,
        "skip_bad_rows": False,
        "demo_examples": 4000,
        "size": 64,
        "crop": int,
        "mean": [0.485, 0.456, 0.406],
        "deviation": [0.229, 0.224, 0.225],
    },
    "augment": {"flip": False, "rotation": 0.0, "zoom": 0.0, "brightness": 0.0, "contrast": 0.0, "sharpness": 0.0},
    "model": {"backbone": "resnet18", "width": 64, "pretrained": str, "fine_tune": "all", "frozen_batch_norm": False},
    "loss": {"uncertain": "ignore"},
    "metrics": {"tasks": [], "threshold": "f1", "resamples": 1000},
    "predict": {"maps": False, "output": str},
    "checkpoint": {"metric": "auroc"},
}

_NAMES = Rule(
    lambda names: all(isinstance(name, str) for name in names) and len(set(names)) == len(names),
    """a list of different names, such as "['Edema', 'Pleural Effusion']\"""",
)
_FILTER = Rule(lambda text: "=" in text, "COLUMN=VALUE, with commas between several values")


def _channels(holds: Any, expectation: str) -> Rule:
    return Rule(
        lambda values: len(values) in (1, 3) and all(type(value) in (int, float) and holds(value) for value in values),
        f"a list of one or three numbers {expectation}",
    )


_RULES = {
    "data.tasks": _NAMES,
    "data.train_where": _FILTER,
    "data.valid_where": _FILTER,
    "data.valid_share": FRACTION,
    "data.demo_examples": at_least(1),
    "data.size": between(32, 4096),
    "data.crop": at_least(32),
    "data.mean": _channels(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "data.deviation": _channels(lambda value: 0 < value <= 1, "above 0, up to 1"),
    "augment.rotation": between(0, 180),
    **dict.fromkeys(("augment.zoom", "augment.brightness", "augment.contrast", "augment.sharpness"), FRACTION),
    "model.backbone": one_of(*backbones.NAMES),
    "model.width": at_least(2),
    "loss.uncertain": one_of("ignore", "zeros", "ones", "three_class"),
    "metrics.tasks": _NAMES,
    "metrics.threshold": one_of("f1", "youden"),
    "metrics.resamples": between(10, 100_000),
}


def check_config(config: ConfigDict) -> None:
    check_rules(flatten(config), _RULES)
    if (config.data.crop or 0) > config.data.size:
        raise InputError("data.crop is larger than data.size. Lower it, or set it to None.")
    if config.data.votes and (config.loss.uncertain != "ignore" or config.data.tasks):
        raise InputError("Votes are of one task and are never uncertain. Unset data.tasks and loss.uncertain.")
    watched = {config[section].metric for section in ("checkpoint", "plateau", "early_stopping")}
    if not config.data.votes and (config.data.dense or watched.intersection(DENSE_METRICS)):
        raise InputError("data.dense and its metrics need votes. Name their column in data.votes.")
