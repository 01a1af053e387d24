"""The CSG recipe's config keys."""

from typing import Any

from ml_collections import ConfigDict

from jtrain.core.config import check_rules, flatten
from jtrain.core.defaults import FRACTION, Rule, at_least, between, one_of, whole_numbers
from jtrain.errors import InputError
from jtrain.recipes.csg.language import MOST_TOKENS
from jtrain.recipes.csg.sampler import LENGTHS

DEFAULTS: dict[str, Any] = {
    "data": {
        "valid_share": 0.1,
        "skip_bad_rows": False,
        "grid": 64,
        "max_tokens": 7,
        "centre": True,
        "fill": True,
        "up": str,
        "demo_examples": 66_000,
    },
    "model": {
        "architecture": "csgnet",
        "channels": [32, 64, 128, 256, 256],
        "embedding": 128,
        "decoder_hidden": 1500,
        "dropout": 0.2,
    },
    "self_training": {"round_steps": int, "real_share": 0.0, "refine": 0},
    "decode": {"beam": 10, "max_length": 8, "grammar": True, "refine": 0},
    "predict": {"output": str, "write": True},
    "checkpoint": {"metric": "iou"},
}

_MOST_DEMO_SHAPES = 100_000
_RULES = {
    "data.valid_share": FRACTION,
    "data.grid": Rule(lambda grid: grid in (16, 32, 64), "16, 32 or 64"),
    "data.max_tokens": between(1, MOST_TOKENS),
    "data.up": one_of("x", "y", "z"),
    "data.demo_examples": between(1, 10_000_000),
    "model.architecture": one_of("csgnet", "matcher"),
    "model.channels": whole_numbers(1),
    "model.embedding": at_least(1),
    "model.decoder_hidden": at_least(1),
    "model.dropout": FRACTION,
    "self_training.round_steps": at_least(1),
    "self_training.real_share": between(0, 1),
    "self_training.refine": between(0, 100),
    "decode.beam": between(1, 100),
    "decode.max_length": between(2, MOST_TOKENS + 1),
    "decode.refine": between(0, 100),
}


def check_config(config: ConfigDict) -> None:
    check_rules(flatten(config), _RULES)
    data, model = config.data, config.model
    if config.self_training.round_steps and not data.train and data.demo_examples > _MOST_DEMO_SHAPES:
        raise InputError(f"Self-training has at most {_MOST_DEMO_SHAPES:,} built-in shapes. Lower data.demo_examples.")
    if model.architecture == "csgnet" and not 1 <= len(model.channels) < data.grid.bit_length():
        raise InputError(
            f"Each of model.channels halves data.grid, so there must be 1 to {data.grid.bit_length() - 1}."
        )
    if not data.train and not config.self_training.round_steps and data.max_tokens < LENGTHS[-1]:
        raise InputError(f"The built-in programs have up to {LENGTHS[-1]} tokens. Raise data.max_tokens.")
