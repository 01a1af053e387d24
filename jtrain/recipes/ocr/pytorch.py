"""VietOCR's state dict under jtrain's names and layouts."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from jtrain.core.recipe import Weights
from jtrain.core.renaming import Renamer
from jtrain.data.vocabulary import RESERVED, UNKNOWN
from jtrain.errors import InputError
from jtrain.recipes.ocr import resnet

TOKEN_AXES = {
    "params/embed/embedding": 0,
    "params/output/kernel": 1,
    "params/output/bias": 0,
    "params/encoder/ctc/kernel": 1,
    "params/encoder/ctc/bias": 0,
}
"""The weights that have a row for each token, and its axis."""

_EMBEDDINGS = {"transformer": "transformer.embed_tgt.weight", "seq2seq": "transformer.decoder.embedding.weight"}
_FIRST_LAYERS = {"vgg": "cnn.model.features.0.weight", "resnet": "cnn.model.conv0_1.weight"}
_BACKBONE = "encoder/backbone"
_STACKS = {"encoder": "encoder/transformer", "decoder": "decoder"}


def convert_vietocr(tensors: Weights, config: ConfigDict, vocabulary_size: int) -> Weights:
    """A tensor that has no place keeps its name, for the caller to report."""
    _check_kind(tensors, config.model)
    _check_vocabulary(tensors.get(_EMBEDDINGS[config.model.head]), vocabulary_size, config.data.without_mask_id)
    # The position code is computed, not learnt.
    renamer = Renamer({name: x for name, x in tensors.items() if not name.endswith("pos_enc.pe")})
    if config.model.backbone == "resnet":
        _move_resnet(renamer)
    else:
        _move_vgg(renamer, config.model.depths)
    renamer.move(_EMBEDDINGS[config.model.head], "params/embed/embedding")
    if config.model.head == "seq2seq":
        _move_seq2seq(renamer, config.model.decoder_hidden)
    else:
        _move_transformer(renamer)
    weights = renamer.result()
    if config.data.without_mask_id:
        for path in TOKEN_AXES.keys() & weights.keys():
            never_chosen = -1e4 if path.endswith("bias") else 0
            weights[path] = np.insert(weights[path], UNKNOWN, never_chosen, TOKEN_AXES[path])
    return weights


def _check_kind(tensors: Weights, model: ConfigDict) -> None:
    for key, marks in (("head", _EMBEDDINGS), ("backbone", _FIRST_LAYERS)):
        found = next((kind for kind, name in marks.items() if name in tensors), model[key])
        if found != model[key]:
            raise InputError(
                f"These weights have VietOCR's {found} {key}, and the config has {model[key]}. "
                f"Use the config that they were trained with, or pass --config.model.{key}={found}."
            )


def _check_vocabulary(embedding: np.ndarray | None, size: int, without_mask_id: bool) -> None:
    if embedding is None or len(embedding) + without_mask_id == size:
        return
    reserved = RESERVED - without_mask_id
    older = " If they date from before August 2020, when VietOCR reserved 3, pass --config.data.without_mask_id=True."
    raise InputError(
        f"These weights have {len(embedding)} token ids: {reserved} reserved and {len(embedding) - reserved} "
        f"characters. The config's vocabulary has {size - RESERVED} characters. Set data.vocabulary to the `vocab` "
        "that they were trained with. To fine-tune on other characters, first `jtrain import` under that one, then "
        "give the folder as init_from." + older * (len(embedding) == size - 1)
    )


def _move_vgg(renamer: Renamer, depths: Sequence[int]) -> None:
    # torchvision numbers every convolution, BatchNorm, ReLU and pool in one sequence.
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            index = 3 * (sum(depths[:stage]) + layer) + stage
            renamer.conv(f"cnn.model.features.{index}", f"{_BACKBONE}/conv_{stage}_{layer}")
            renamer.norm(f"cnn.model.features.{index + 1}", f"{_BACKBONE}/norm_{stage}_{layer}")
    renamer.dense("cnn.model.last_conv_1x1", "encoder/project")


def _move_resnet(renamer: Renamer) -> None:
    plain = {"0_1": "stem_0", "0_2": "stem_1", "1": "after_0", "2": "after_1", "3": "after_2"}
    folded = {"4_1": "last_0", "4_2": "last_1"}
    layers = [(f"conv{number}", f"bn{number}", path) for number, path in (plain | folded).items()]
    for stage, blocks in enumerate(resnet.BLOCKS):
        parts = ("conv1", "bn1", "first"), ("conv2", "bn2", "second"), ("downsample.0", "downsample.1", "shortcut")
        for index, (conv, norm, part) in itertools.product(range(blocks), parts):
            block = f"layer{stage + 1}.{index}"
            layers.append((f"{block}.{conv}", f"{block}.{norm}", f"block_{stage}_{index}/{part}"))
    for conv, norm, path in layers:
        renamer.conv(f"cnn.model.{conv}", f"{_BACKBONE}/{path}/conv", fold=path in folded.values())
        renamer.norm(f"cnn.model.{norm}", f"{_BACKBONE}/{path}/norm")


def _move_transformer(renamer: Renamer) -> None:
    renamer.dense("transformer.fc", "output")
    for stack, root in _STACKS.items():
        prefix = f"transformer.transformer.{stack}"
        renamer.norm(f"{prefix}.norm", f"{root}/norm")
        for number in {match[1] for name in renamer.rest if (match := re.match(rf"{prefix}\.layers\.(\d+)\.", name))}:
            renamer.transformer_layer(f"{prefix}.layers.{number}", f"{root}/layers_{number}", stack == "decoder")


def _move_seq2seq(renamer: Renamer, state_size: int) -> None:
    renamer.both_ways("transformer.encoder.rnn", "encoder")
    renamer.dense("transformer.encoder.fc", "bridge")
    renamer.recurrent("transformer.decoder.rnn", "decoder")
    renamer.dense("transformer.decoder.fc_out", "output")
    attention = "transformer.decoder.attention"
    renamer.additive_attention(f"{attention}.attn", f"{attention}.v.weight", "attention", state_size)
