"""Converts an AudioCaption state dict, or a pretrained encoder's, to this recipe's parameters."""

import math

from jtrain.errors import InputError
from jtrain.recipes.caption.config import Architecture, CaptionConfig
from jtrain.recipes.caption.models.model import WORD_VECTORS
from jtrain.storage.torch_import import StateDictConverter
from jtrain.storage.weights import Weights

_PANNS_AUDIO_KEYS = {
    **{"rate": 32_000, "fft": 1024, "window": 1024, "hop": 320},
    **{"mels": 64, "lowest": 50, "highest": 14_000, "scale": "slaney", "floor": 1e-10},
}
_DECIBELS_PER_UNIT = 10 / math.log(10)
"""PANNs' features are 10 log10 of the energy, and ours its natural logarithm."""


def convert_audiocaption(tensors: Weights, model: Architecture) -> Weights:
    """Rename and reshape `tensors`, which must come from the network that `model` describes."""
    # In a self-critical checkpoint every name starts with "model.".
    converter = StateDictConverter({name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    (_move_crnn if model.encoder == "crnn" else _move_cnn10)(converter, len(model.channels))
    for name in ("decoder.word_embeddings.weight", "decoder.word_embeddings.0.weight"):
        converter.move(name, WORD_VECTORS)
    converter.dense("decoder.word_embeddings.1", "projection")
    if model.decoder == "transformer":
        converter.rest.pop("decoder.pos_encoder.pe", None)
        for n in range(model.decoder_layers):
            converter.transformer_layer(f"decoder.model.layers.{n}", f"decoder/stack/layers_{n}", is_decoder=True)
        converter.dense("decoder.outputlayer", "output")
    else:
        converter.recurrent("decoder.model", "decoder/gru")
        converter.dense("decoder.classifier", "output")
    if model.decoder == "attention_gru":
        converter.additive_attention("decoder.attn.h2attn", "decoder.attn.v", "decoder/attention", model.decoder_hidden)
    return converter.result()


def convert_encoder(tensors: Weights, settings: CaptionConfig) -> Weights:
    """Return the encoder of an AudioCaption checkpoint, of a file with its encoder alone, or of PANNs' CNN10.

    What else the file has, such as the tagger that it was pretrained with, is left out.
    """
    tensors = {name.removeprefix("model.").removeprefix("encoder."): x for name, x in tensors.items()}
    is_panns = "conv_block1.conv1.weight" in tensors
    audio = _PANNS_AUDIO_KEYS if is_panns else {}
    flags = [f"--config.audio.{key}={value}" for key, value in audio.items() if getattr(settings.audio, key) != value]
    if settings.data.standardise:
        flags.append("--config.data.standardise=False")
    if flags:
        raise InputError(f"{settings.start.encoder} was trained on other audio features. Pass {' '.join(flags)}.")
    model = settings.architecture
    converter = StateDictConverter({f"encoder.{name}": x for name, x in tensors.items()})
    if is_panns:
        _move_panns(converter)
    else:
        (_move_crnn if model.encoder == "crnn" else _move_cnn10)(converter, len(model.channels))
    return {path: x for path, x in converter.result().items() if "/encoder/" in path}


def _move_panns(converter: StateDictConverter) -> None:
    # The first BatchNorm takes up the change of unit.
    for statistic, power in (("running_mean", 1), ("running_var", 2)):
        if (name := f"encoder.bn0.{statistic}") in converter.rest:
            converter.rest[name] = converter.rest[name] / _DECIBELS_PER_UNIT**power
    converter.norm("encoder.bn0", "encoder/norm_bands")
    # Six blocks are looked for, so that the deeper CNN14 is refused, and not cut short.
    for stage in range(6):
        for index in range(2):
            converter.conv(f"encoder.conv_block{stage + 1}.conv{index + 1}", f"encoder/conv_{stage}_{index}")
            converter.norm(f"encoder.conv_block{stage + 1}.bn{index + 1}", f"encoder/norm_{stage}_{index}")
    converter.dense("encoder.fc1", "encoder/summary")


def _move_crnn(converter: StateDictConverter, stages: int) -> None:
    position = 0
    for stage in range(stages):
        blocks = 1 if stage == 0 else 2
        for index in range(blocks):
            converter.norm(f"encoder.features.{position}.block.0", f"encoder/norm_{stage}_{index}")
            converter.conv(f"encoder.features.{position}.block.1", f"encoder/conv_{stage}_{index}")
            position += 1
        position += 1  # The pooling layer has an index too.
    converter.bidirectional("encoder.gru", "encoder")


def _move_cnn10(converter: StateDictConverter, stages: int) -> None:
    converter.norm("encoder.init_bn", "encoder/norm_bands")
    for stage in range(stages):
        for index in range(2):
            converter.conv(f"encoder.features.{3 * stage}.{3 * index}", f"encoder/conv_{stage}_{index}")
            converter.norm(f"encoder.features.{3 * stage}.{3 * index + 1}", f"encoder/norm_{stage}_{index}")
    converter.dense("encoder.embedding", "encoder/summary")
