"""The OCR recipe's config keys. The defaults describe the compact model."""

import math
from typing import Any

from ml_collections import ConfigDict

from jtrain.core.config import check_rules, flatten
from jtrain.core.defaults import FRACTION, Rule, at_least, between, one_of, whole_numbers
from jtrain.errors import InputError
from jtrain.recipes.ocr import resnet
from jtrain.recipes.ocr.encoders import PATCH

DEFAULTS: dict[str, Any] = {
    "data": {
        "vocabulary": str,
        "without_mask_id": False,
        "valid_share": 0.1,
        "skip_bad_rows": False,
        "quoted": bool,
        "path_column": str,
        "text_column": str,
        "fonts": [],
        "corpus": str,
        "rendered_lines": int,
        "rendered_length": 40,
        "demo_examples": 40_000,
        "right_to_left": False,
        "trim": False,
        "straighten": False,
        "height": 32,
        "min_width": 8,
        "max_width": 4096,
        "width_step": 1,
        "squeeze": False,
        "stretch": float,
        "buckets": 5,
    },
    "augment": {"warp": 0.0, "distort": 0.0, "colour": 0.0, "zoom": 1.0, "vietocr": False},
    "model": {
        "architecture": "compact",
        "backbone": "vgg",
        "head": "transformer",
        "channels": [32, 64, 96],
        "depths": [1, 1, 2],
        "pools": [[2, 2], [2, 1], [1, 1]],
        "features": 128,
        "heads": 4,
        "feedforward": 256,
        "encoder_layers": 2,
        "decoder_layers": 1,
        "guided": False,
        "encoder_hidden": 256,
        "decoder_hidden": 256,
        "embedding": 256,
        "dropout": 0.1,
        "input_dropout": float,
        "encoder_dropout": 0.1,
    },
    "loss": {"ctc_weight": 1.0, "label_smoothing": 0.0, "input_noise": 0.0},
    "decode": {"method": str, "beam": 1, "ctc_weight": 0.5, "max_length": 1024},
    "checkpoint": {"metric": "cer"},
}

_RULES = {
    "data.valid_share": FRACTION,
    "data.fonts": Rule(lambda paths: all(isinstance(path, str) for path in paths), "a path or a list of paths"),
    "data.rendered_lines": between(1, 10_000_000),
    "data.rendered_length": between(1, 200),
    "data.demo_examples": at_least(1),
    "data.height": between(2, 512),
    "data.max_width": between(1, 16384),
    "data.width_step": at_least(1),
    "data.stretch": between(1, 4),
    "data.buckets": between(1, 8),
    "augment.warp": between(0, 1),
    "augment.distort": between(0, 1),
    "augment.colour": between(0, 0.5),
    "augment.zoom": between(1, 4),
    "model.architecture": one_of("compact", "vietocr"),
    "model.backbone": one_of("vgg", "resnet"),
    "model.head": one_of("transformer", "seq2seq"),
    "model.channels": whole_numbers(1),
    "model.depths": whole_numbers(1),
    "model.pools": Rule(
        lambda pools: all(isinstance(pool, list) and len(pool) == 2 and whole_numbers(1).holds(pool) for pool in pools),
        "a list of [height, width] pairs",
    ),
    "model.features": Rule(lambda features: features > 0 and features % 2 == 0, "even"),
    "model.heads": at_least(1),
    "model.feedforward": at_least(1),
    "model.encoder_layers": at_least(0),
    "model.decoder_layers": at_least(1),
    "model.encoder_hidden": at_least(1),
    "model.decoder_hidden": at_least(1),
    "model.embedding": at_least(1),
    "model.input_dropout": FRACTION,
    "model.dropout": FRACTION,
    "model.encoder_dropout": FRACTION,
    "loss.ctc_weight": at_least(0),
    "loss.label_smoothing": FRACTION,
    "loss.input_noise": FRACTION,
    "decode.method": one_of("ctc", "attention", "joint"),
    "decode.ctc_weight": between(0, 1),
    "decode.beam": between(1, 64),
    "decode.max_length": between(1, 4096),
}


def is_compact(config: ConfigDict) -> bool:
    return config.model.architecture == "compact"


def strides(config: ConfigDict) -> tuple[int, int]:
    """Return how many pixels, down and across, make one cell of the encoder's last feature map."""
    if config.model.backbone == "resnet":
        return resnet.STRIDES
    patch = PATCH if is_compact(config) else 1
    pools = config.model.pools
    return patch * math.prod(down for down, _ in pools), patch * math.prod(across for _, across in pools)


def has_ctc(config: ConfigDict) -> bool:
    return is_compact(config) and config.loss.ctc_weight > 0


def decoding_method(config: ConfigDict) -> str:
    if config.decode.method is not None:
        return config.decode.method
    return "ctc" if has_ctc(config) and config.decode.beam == 1 else "attention"


def check_config(config: ConfigDict) -> None:
    check_rules(flatten(config), _RULES)
    model, data, method = config.model, config.data, decoding_method(config)
    down, across = strides(config)
    faults = {
        "model.channels, model.depths and model.pools need one entry for each stage.": not (
            len(model.channels) == len(model.depths) == len(model.pools)
        ),
        "model.features must be a multiple of model.heads.": model.head == "transformer"
        and model.features % model.heads,
        "model.backbone=resnet and model.head=seq2seq need model.architecture=vietocr.": is_compact(config)
        and (model.backbone, model.head) != ("vgg", "transformer"),
        "The ResNet needs model.features of 16 or more.": model.backbone == "resnet" and model.features < 16,
        f"data.height must be {down} or more, by which the model pools it.": data.height < down,
        f"data.height must be a multiple of {down}, by which the model pools it.": is_compact(config)
        and data.height % down,
        f"data.min_width must be from {across} to data.max_width.": not across <= data.min_width <= data.max_width,
        "This model has no trained CTC head. Use decode.method=attention.": method != "attention"
        and not has_ctc(config),
        "model.guided needs the compact model, with loss.ctc_weight above 0.": model.guided and not has_ctc(config),
    }
    for message, is_fault in faults.items():
        if is_fault:
            raise InputError(message)
