"""The captioner's config keys."""

from typing import Any

from ml_collections import ConfigDict

from jtrain.core.config import check_rules, flatten
from jtrain.core.defaults import FRACTION, POSITIVE, Rule, at_least, between, one_of, whole_numbers
from jtrain.errors import InputError

DEFAULTS: dict[str, Any] = {
    "data": {
        "audio": str,
        "valid_audio": str,
        "valid_share": 0.1,
        "skip_bad_rows": False,
        "quoted": bool,
        "language": "en",
        "vocabulary": str,
        "min_count": 1,
        "standardise": True,
        "max_seconds": 120.0,
        "buckets": 3,
        "demo_examples": 3000,
    },
    "audio": {
        "rate": 44100,
        "fft": 2048,
        "window": 1764,
        "hop": 882,
        "mels": 64,
        "lowest": 0.0,
        "highest": 8000.0,
        "scale": "slaney",
        "floor": 2.0**-52,
    },
    "augment": {"share": 0.0, "masks": 2, "frames": 30, "mels": 15},
    "model": {
        "encoder": "cnn10",
        "channels": list,
        "pools": list,
        "encoder_hidden": 128,
        "encoder_dropout": float,
        "decoder": "attention_gru",
        "embedding": int,
        "decoder_hidden": 512,
        "decoder_layers": 2,
        "heads": 4,
        "feedforward": 2048,
        "dropout": float,
        "word_vectors": str,
        "tune_word_vectors": True,
    },
    "loss": {"label_smoothing": 0.0, "scheduled_sampling": str, "final_teacher_forcing": float},
    "reinforce": {"reward": str, "temperature": 1.0},
    "decode": {"beam": 1, "max_length": 20},
    "metrics": {"spice": False},
    "predict": {"submission": str},
    "checkpoint": {"metric": "cider"},
}

# What a key of `model` that is left unset stands for: the original's value for that network.
_ORIGINAL: dict[str, dict[str, Any]] = {
    "crnn": {"channels": [32, 128, 128], "pools": [[2, 4], [2, 4], [1, 4]], "encoder_dropout": 0.3},
    "cnn10": {"channels": [64, 128, 256, 512], "pools": [[2, 2]] * 4, "encoder_dropout": 0.2},
    "gru": {"embedding": 256, "dropout": 0.3},
    "attention_gru": {"embedding": 512, "dropout": 0.5},
    "transformer": {"embedding": 256, "dropout": 0.5},
}

_SIZES = ("encoder_hidden", "embedding", "decoder_hidden", "decoder_layers", "heads", "feedforward")
_RULES = {
    "data.valid_share": FRACTION,
    "data.language": one_of("en", "zh"),
    "data.min_count": at_least(1),
    "data.max_seconds": between(0.1, 3600),
    "data.buckets": at_least(1),
    "data.demo_examples": at_least(1),
    "audio.rate": between(1000, 384_000),
    "audio.fft": between(16, 65_536),
    "audio.window": at_least(2),
    "audio.hop": at_least(1),
    "audio.mels": between(1, 1024),
    "audio.lowest": at_least(0),
    "audio.scale": one_of("slaney", "htk"),
    "audio.floor": POSITIVE,
    "augment.share": between(0, 1),
    "augment.masks": at_least(0),
    "augment.frames": at_least(0),
    "augment.mels": at_least(0),
    "model.encoder": one_of("crnn", "cnn10"),
    "model.channels": whole_numbers(1),
    "model.pools": Rule(
        lambda pools: all(isinstance(pool, list) and len(pool) == 2 and whole_numbers(1).holds(pool) for pool in pools),
        "a list of [time, mel] pairs",
    ),
    "model.decoder": one_of("gru", "attention_gru", "transformer"),
    **{f"model.{size}": at_least(1) for size in _SIZES},
    **dict.fromkeys(("model.encoder_dropout", "model.dropout", "loss.label_smoothing"), FRACTION),
    "loss.scheduled_sampling": one_of("linear", "exponential"),
    "loss.final_teacher_forcing": between(0, 1),
    "reinforce.reward": Rule(
        lambda name: name in ("cider", "spider") or ":" in name, "cider, spider or package.module:function"
    ),
    "reinforce.temperature": POSITIVE,
    "decode.beam": between(1, 100),
    "decode.max_length": between(1, 1000),
}


def model_settings(config: ConfigDict) -> ConfigDict:
    given = {key: value for key, value in config.model.items() if value is not None}
    return ConfigDict(_ORIGINAL[config.model.encoder] | _ORIGINAL[config.model.decoder] | given)


def check_config(config: ConfigDict) -> None:
    check_rules(flatten(config), _RULES)
    data, audio, model = config.data, config.audio, model_settings(config)
    if audio.window > audio.fft:
        raise InputError("audio.window is longer than audio.fft. Lower it.")
    if not audio.lowest < audio.highest <= audio.rate / 2:
        raise InputError("audio.highest must be above audio.lowest, and at most half of audio.rate.")
    if not model.channels or len(model.channels) != len(model.pools):
        raise InputError("model.channels and model.pools must have one entry for each stage.")
    bands = audio.mels
    for _, across in model.pools:
        bands //= across
    if not bands:
        raise InputError(f"model.pools leaves nothing of {audio.mels} mel bands. Pool less, or raise audio.mels.")
    if model.decoder == "transformer" and (model.embedding % model.heads or model.embedding % 2):
        raise InputError("The transformer's width, model.embedding, must be even and a multiple of model.heads.")
    if data.audio and not (data.train or data.valid):
        raise InputError("data.audio is set, but there are no captions. Name their file in data.train.")
    if data.valid_audio and not data.valid:
        raise InputError("data.valid_audio is set, but there are no captions. Name their file in data.valid.")
    watched = {config[section].metric for section in ("checkpoint", "plateau", "early_stopping")}
    if watched & {"spice", "spider"} and not config.metrics.spice:
        raise InputError("spice and spider are computed only with --config.metrics.spice=True.")
    if data.language == "zh" and (config.metrics.spice or config.reinforce.reward == "spider"):
        raise InputError("SPICE parses English alone. Use cider for Chinese captions.")
