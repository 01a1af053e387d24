"""AudioCaption's weights under our names."""

from ml_collections import ConfigDict

from jtrain.core.recipe import Weights
from jtrain.core.renaming import Renamer
from jtrain.recipes.caption.defaults import model_settings
from jtrain.recipes.caption.model import WORD_VECTORS


def convert_audiocaption(tensors: Weights, config: ConfigDict) -> Weights:
    # Self-critical training wraps the model in another.
    renamer = Renamer({name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    model = model_settings(config)
    (_move_crnn if model.encoder == "crnn" else _move_cnn10)(renamer, len(model.channels))
    for name in ("decoder.word_embeddings.weight", "decoder.word_embeddings.0.weight"):
        renamer.move(name, f"params/{WORD_VECTORS}")
    renamer.dense("decoder.word_embeddings.1", "projection")
    if model.decoder == "transformer":
        _move_transformer(renamer, model.decoder_layers)
    else:
        renamer.recurrent("decoder.model", "decoder/gru")
        renamer.dense("decoder.classifier", "output")
    if model.decoder == "attention_gru":
        renamer.additive_attention("decoder.attn.h2attn", "decoder.attn.v", "decoder/attention", model.decoder_hidden)
    return renamer.result()


def _move_crnn(renamer: Renamer, stages: int) -> None:
    position = 0
    for stage in range(stages):
        for index in range(2 if stage else 1):
            renamer.norm(f"encoder.features.{position}.block.0", f"encoder/norm_{stage}_{index}")
            renamer.conv(f"encoder.features.{position}.block.1", f"encoder/conv_{stage}_{index}")
            position += 1
        position += 1  # The pool.
    renamer.both_ways("encoder.gru", "encoder")


def _move_cnn10(renamer: Renamer, stages: int) -> None:
    renamer.norm("encoder.init_bn", "encoder/norm_bands")
    for stage in range(stages):
        for index in range(2):
            renamer.conv(f"encoder.features.{3 * stage}.{3 * index}", f"encoder/conv_{stage}_{index}")
            renamer.norm(f"encoder.features.{3 * stage}.{3 * index + 1}", f"encoder/norm_{stage}_{index}")
    renamer.dense("encoder.embedding", "encoder/summary")


def _move_transformer(renamer: Renamer, layers: int) -> None:
    renamer.rest.pop("decoder.pos_encoder.pe", None)
    for layer in range(layers):
        renamer.transformer_layer(f"decoder.model.layers.{layer}", f"decoder/stack/layers_{layer}", is_decoder=True)
    renamer.dense("decoder.outputlayer", "output")
