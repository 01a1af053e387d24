"""The config keys for CLEVR. Their defaults are the original's."""

from typing import Any

from ml_collections import ConfigDict

from jtrain.core.config import check_rules, flatten
from jtrain.core.defaults import FRACTION, POSITIVE, Rule, at_least, between, one_of, whole_numbers
from jtrain.errors import InputError
from jtrain.nn.backbones import RESNET_BLOCKS
from jtrain.recipes.clevr.programs import MOST_TOKENS

BASELINES = ("lstm", "cnn_lstm", "cnn_lstm_sa")

DEFAULTS: dict[str, Any] = {
    "data": {
        "images": str,
        "valid_images": str,
        "scenes": str,
        "valid_scenes": str,
        "scene_size": [320, 480],
        "tokens": str,
        "valid_tokens": str,
        "shuffle_tokens": False,
        "vocabulary": str,
        "families": str,
        "first": int,
        "valid_first": int,
        "valid_share": 0.1,
        "min_count": 1,
        "local_copy": str,
        "buckets": 1,
        "demo_examples": 16_000,
    },
    "features": {"backbone": str, "weights": "timm/resnet101.tv_in1k", "size": 224, "stages": 3, "shape": list},
    "start": {"generator": str, "engine": str},
    "train": {"generator": True, "engine": True, "encoder_only": False, "on_programs": False},
    "loss": {"answer_weight": 1.0, "reconstruction_weight": 0.0},
    "reinforce": {"decay": 0.9, "temperature": 1.0},
    "model": {
        "architecture": "joint",
        "task": "questions",
        "text": {"embedding": 300, "hidden": 256, "layers": 2, "dropout": 0.0},
        "word_vectors": str,
        "pixels": {"size": [64, 80], "channels": [32, 64], "tower": False},
        "mask": {"size": [320, 320], "widths": [128, 128, 32, 4]},
        "tokens": {"hidden": 98, "channels": 32},
        "engine": {
            "modules": "residual",
            "width": 128,
            "stem_layers": 2,
            "stem_norm": False,
            "kernel": 3,
            "residual": True,
        },
        "baseline": {"blocks": 0, "width": 128, "attention": 512, "rounds": 2},
        "classifier": {"projection": 512, "pool": 2, "hidden": [1024], "norm": False, "dropout": 0.0},
    },
    "decode": {"beam": 1, "max_length": 30},
    "metrics": {"training_examples": 1000},
    "predict": {
        "question": str,
        "program": str,
        "generator": str,
        "images": str,
        "output": str,
        "submission": str,
        "tokens": str,
        "modules": False,
    },
    "checkpoint": {"metric": "accuracy"},
}


def _sizes(count: int) -> Rule:
    return Rule(lambda sizes: len(sizes) == count and whole_numbers(1).holds(sizes), f"{count} whole numbers above 0")


_RULES = {
    **dict.fromkeys(
        (
            *(f"data.{key}" for key in ("first", "valid_first", "min_count", "buckets", "demo_examples")),
            *(f"model.text.{key}" for key in ("embedding", "hidden", "layers")),
            *("model.engine.stem_layers", "model.baseline.width", "model.baseline.attention"),
        ),
        at_least(1),
    ),
    **dict.fromkeys(("model.baseline.blocks", "model.baseline.rounds", "metrics.training_examples"), at_least(0)),
    "model.classifier.projection": at_least(0),
    "model.engine.width": at_least(2),
    "model.classifier.pool": at_least(1),
    "model.engine.modules": one_of("residual", "attention"),
    **dict.fromkeys(
        ("data.valid_share", "reinforce.decay", "model.text.dropout", "model.classifier.dropout"), FRACTION
    ),
    "features.backbone": one_of(*RESNET_BLOCKS),
    "features.size": between(32, 2048),
    "features.stages": between(1, 4),
    "features.shape": _sizes(3),
    "reinforce.temperature": POSITIVE,
    "model.architecture": one_of("generator", "engine", "joint", *BASELINES),
    "model.task": one_of("questions", "expressions", "text"),
    **dict.fromkeys(("model.pixels.size", "model.mask.size", "data.scene_size"), _sizes(2)),
    **dict.fromkeys(("model.tokens.hidden", "model.tokens.channels"), at_least(1)),
    **dict.fromkeys(("loss.answer_weight", "loss.reconstruction_weight"), at_least(0)),
    **dict.fromkeys(
        ("model.pixels.channels", "model.mask.widths"),
        Rule(lambda widths: bool(widths) and whole_numbers(1).holds(widths), "a list of widths"),
    ),
    "model.engine.kernel": Rule(lambda size: size > 0 and size % 2 == 1, "odd"),
    "model.classifier.hidden": whole_numbers(1),
    "decode.beam": between(1, 100),
    "decode.max_length": between(1, MOST_TOKENS),
}


def has_generator(config: ConfigDict) -> bool:
    return config.model.architecture in ("generator", "joint") or bool(config.start.generator)


def has_engine(config: ConfigDict) -> bool:
    return config.model.architecture in ("engine", "joint")


def sees_images(config: ConfigDict) -> bool:
    return config.model.architecture not in ("generator", "lstm")


def draws_masks(config: ConfigDict) -> bool:
    return has_engine(config) and config.model.task == "expressions"


def reads_letters(config: ConfigDict) -> bool:
    return has_engine(config) and config.model.task == "text"


def reinforces(config: ConfigDict) -> bool:
    return config.model.architecture == "joint" and not config.train.on_programs


def trains_generator(config: ConfigDict) -> bool:
    return config.model.architecture in ("generator", "joint") and config.train.generator


def check_config(config: ConfigDict) -> None:
    check_rules(flatten(config), _RULES)
    kind, data, train = config.model.architecture, config.data, config.train
    if (config.start.engine and not has_engine(config)) or (config.start.generator and kind in BASELINES):
        raise InputError(f"A key under start names a network that model.architecture={kind} does not have.")
    if train.encoder_only and kind not in BASELINES:
        raise InputError("train.encoder_only is for the baselines. A module network has train.engine=False.")
    if kind not in BASELINES and not (trains_generator(config) or (has_engine(config) and train.engine)):
        raise InputError("train.generator and train.engine leave nothing to train.")
    if (data.images and not (data.train or data.valid)) or (data.valid_images and not data.valid):
        raise InputError("Images are named, but no questions about them. Name those in data.train or data.valid.")
    if kind in BASELINES and config.model.task == "expressions":
        raise InputError("A baseline cannot draw masks. Set model.architecture to engine or joint.")
    if has_engine(config) and not (
        config.loss.answer_weight or (reads_letters(config) and config.loss.reconstruction_weight)
    ):
        raise InputError("The keys under loss leave nothing to train. Only model.task=text has a reconstruction.")
