"""The layout model's config keys. The model's defaults are Text2Scene's sizes."""

from typing import Any

from ml_collections import ConfigDict

from jtrain.core.config import check_rules, flatten
from jtrain.core.defaults import FRACTION, at_least, between, one_of, whole_numbers
from jtrain.errors import InputError

DEFAULTS: dict[str, Any] = {
    "data": {
        "instances": str,
        "valid_instances": str,
        "valid_share": 0.1,
        "skip_bad_rows": False,
        "min_area": 0.01,
        "max_objects": 9,
        "max_tokens": 25,
        "vocabulary": str,
        "min_count": 1,
        "buckets": 3,
        "demo_examples": 40_000,
    },
    "model": {
        "bert": str,
        "bert_dropout": 0.1,
        "embedding": 300,
        "encoder_hidden": 256,
        "word_vectors": str,
        "canvas": 64,
        "channels": [128, 256],
        "decoder_hidden": 512,
        "grid": 28,
        "head": "grid",
        "additions": False,
    },
    "loss": {
        "class_weight": 8.0,
        "position_weight": 2.0,
        "scale_weight": 1.0,
        "ratio_weight": 1.0,
        "attention_weight": 0.0,
        "end_weight": 0.0,
        "teacher_forcing": True,
    },
    "decode": {"max_length": 10, "temperature": 0.0, "seed": 0},
    "metrics": {"scenes": str, "matches": str},
    "predict": {"output": str, "write": True},
    "checkpoint": {"metric": "unigram_f3"},
}

_RULES = {
    "data.valid_share": FRACTION,
    "data.min_area": FRACTION,
    "data.max_objects": between(1, 100),
    "data.max_tokens": between(3, 512),
    "data.min_count": at_least(1),
    "data.buckets": at_least(1),
    "data.demo_examples": between(1, 1_000_000),
    "model.bert_dropout": FRACTION,
    "model.embedding": at_least(1),
    "model.encoder_hidden": at_least(1),
    "model.canvas": between(8, 256),
    "model.channels": whole_numbers(1),
    "model.decoder_hidden": at_least(2),
    "model.grid": between(2, 128),
    "model.head": one_of("grid", "box"),
    **{f"loss.{key}": at_least(0) for key in DEFAULTS["loss"] if key.endswith("_weight")},
    "decode.max_length": between(1, 101),
    "decode.temperature": at_least(0),
    "decode.seed": between(0, 2**32 - 1),
}


def check_config(config: ConfigDict) -> None:
    check_rules(flatten(config), _RULES)
    data, model = config.data, config.model
    if len(model.channels) != 2:
        raise InputError("model.channels must have two entries, one for each of the canvas's residual blocks.")
    if model.bert and (model.word_vectors or data.vocabulary):
        raise InputError("model.word_vectors and data.vocabulary are for the GRU. Unset them, or unset model.bert.")
    for instances, captions in (("instances", "train"), ("valid_instances", "valid")):
        if data[instances] and not data[captions]:
            raise InputError(f"data.{instances} is set, but there are no captions. Name their file in data.{captions}.")
