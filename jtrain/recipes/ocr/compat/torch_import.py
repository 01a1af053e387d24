"""Converts VietOCR's PyTorch state dict to jtrain's parameter paths and layouts."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jtrain.data.formats import hub
from jtrain.data.vocabulary import RESERVED, UNKNOWN
from jtrain.errors import InputError
from jtrain.recipes.ocr.config import OcrConfig
from jtrain.recipes.ocr.models import resnet
from jtrain.recipes.ocr.models.model import TOKEN_AXES
from jtrain.storage.torch_import import StateDictConverter, read_pytorch
from jtrain.storage.weights import Weights, check_fit

logger = logging.getLogger(__name__)

_EMBEDDINGS = {"transformer": "transformer.embed_tgt.weight", "seq2seq": "transformer.decoder.embedding.weight"}
_FIRST_LAYERS = {"vgg": "cnn.model.features.0.weight", "resnet": "cnn.model.conv0_1.weight"}
_BACKBONE = "encoder/backbone"
_STACKS = {"encoder": "encoder/transformer", "decoder": "decoder"}


def convert_vietocr(tensors: Weights, config: OcrConfig) -> Weights:
    """Return the converted weights. An unknown tensor keeps its name, so that the caller can report it."""
    if config.model.is_compact:
        raise InputError("The compact model has no PyTorch original. VietOCR's weights need --config=ocr_vietocr.")
    if (vocabulary := config.data.given_vocabulary()) is None:
        raise InputError("VietOCR's weights hold no vocabulary. Set data.vocabulary to the one they were trained with.")
    _check_kind(tensors, "head", config.model.head, _EMBEDDINGS)
    _check_kind(tensors, "backbone", config.model.backbone, _FIRST_LAYERS)
    _check_vocabulary(tensors.get(_EMBEDDINGS[config.model.head]), len(vocabulary), config.data.without_mask_id)
    # The position encoding is computed, not learnt.
    converter = StateDictConverter({name: x for name, x in tensors.items() if not name.endswith("pos_enc.pe")})
    if config.model.backbone == "resnet":
        _move_resnet(converter)
    else:
        _move_vgg(converter, config.model.depths, "cnn.model.")
        converter.dense("cnn.model.last_conv_1x1", "encoder/project")
    converter.move(_EMBEDDINGS[config.model.head], "params/embed/embedding")
    if config.model.head == "seq2seq":
        _move_seq2seq(converter, config.model.decoder_hidden)
    else:
        _move_transformer(converter)
    weights = converter.result()
    if config.data.without_mask_id:
        # Old weights have no row for the mask id. The new row's bias keeps it from ever being predicted.
        for path in TOKEN_AXES.keys() & weights.keys():
            fill = -1e4 if path.endswith("bias") else 0
            weights[path] = np.insert(weights[path], UNKNOWN, fill, TOKEN_AXES[path])
    return weights


def read_imagenet_vgg(source: str, depths: Sequence[int], expected: Mapping[str, Any]) -> Weights:
    """Return the convolutions of torchvision's or timm's `vgg19_bn`, for a model with the `expected` shapes."""
    tensors = read_pytorch(hub.weights_file(source)).tensors
    converter = StateDictConverter({name: x for name, x in tensors.items() if name.startswith("features.")})
    _move_vgg(converter, depths)
    weights = converter.result()
    wanted = {path: x for path, x in expected.items() if f"/{_BACKBONE}/" in path}
    check_fit(weights, wanted, source, "Is it a vgg19_bn? To start from random weights, set model.pretrained to None.")
    logger.info("Starting the VGG from %s.", source)
    return {path: x.astype(wanted[path].dtype) for path, x in weights.items()}


def _check_kind(tensors: Weights, key: str, configured: str, tensor_names: Mapping[str, str]) -> None:
    """Refuse weights of another head or backbone. `tensor_names` has, for each kind, a tensor that only it has."""
    found = next((kind for kind, name in tensor_names.items() if name in tensors), configured)
    if found != configured:
        raise InputError(
            f"These weights have VietOCR's {found} {key}, and the config has {configured}. "
            f"Use the config that they were trained with, or pass --config.model.{key}={found}."
        )


def _check_vocabulary(embedding: np.ndarray | None, size: int, without_mask_id: bool) -> None:
    if embedding is None or len(embedding) + without_mask_id == size:
        return
    reserved = RESERVED - without_mask_id
    hint = " If they date from before August 2020, when VietOCR reserved 3, pass --config.data.without_mask_id=True."
    raise InputError(
        f"These weights have {len(embedding)} token ids: {reserved} reserved and {len(embedding) - reserved} "
        f"characters. The config's vocabulary has {size - RESERVED} characters. Set data.vocabulary to the `vocab` "
        "that they were trained with. To fine-tune on other characters, first `jtrain import` under that one, then "
        "give the folder as init_from." + (hint if len(embedding) == size - 1 else "")
    )


def _move_vgg(converter: StateDictConverter, depths: Sequence[int], prefix: str = "") -> None:
    # torchvision numbers every convolution, BatchNorm, ReLU and pool in one sequence.
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            index = 3 * (sum(depths[:stage]) + layer) + stage
            converter.conv(f"{prefix}features.{index}", f"{_BACKBONE}/conv_{stage}_{layer}")
            converter.norm(f"{prefix}features.{index + 1}", f"{_BACKBONE}/norm_{stage}_{layer}")


def _move_resnet(converter: StateDictConverter) -> None:
    plain = {"0_1": "stem_0", "0_2": "stem_1", "1": "after_0", "2": "after_1", "3": "after_2"}
    folded = {"4_1": "last_0", "4_2": "last_1"}
    layers = [(f"conv{number}", f"bn{number}", path) for number, path in (plain | folded).items()]
    for stage, blocks in enumerate(resnet.BLOCKS):
        parts = ("conv1", "bn1", "first"), ("conv2", "bn2", "second"), ("downsample.0", "downsample.1", "shortcut")
        for index, (conv, norm, part) in itertools.product(range(blocks), parts):
            block = f"layer{stage + 1}.{index}"
            layers.append((f"{block}.{conv}", f"{block}.{norm}", f"block_{stage}_{index}/{part}"))
    for conv, norm, path in layers:
        converter.conv(f"cnn.model.{conv}", f"{_BACKBONE}/{path}/conv", fold=path in folded.values())
        converter.norm(f"cnn.model.{norm}", f"{_BACKBONE}/{path}/norm")


def _move_transformer(converter: StateDictConverter) -> None:
    converter.dense("transformer.fc", "output")
    for stack, root in _STACKS.items():
        prefix = f"transformer.transformer.{stack}"
        converter.norm(f"{prefix}.norm", f"{root}/norm")
        matches = (re.match(rf"{prefix}\.layers\.(\d+)\.", name) for name in converter.rest)
        numbers = {match[1] for match in matches if match}
        for number in numbers:
            converter.transformer_layer(f"{prefix}.layers.{number}", f"{root}/layers_{number}", stack == "decoder")


def _move_seq2seq(converter: StateDictConverter, state_size: int) -> None:
    converter.bidirectional("transformer.encoder.rnn", "encoder")
    converter.dense("transformer.encoder.fc", "bridge")
    converter.recurrent("transformer.decoder.rnn", "decoder")
    converter.dense("transformer.decoder.fc_out", "output")
    attention = "transformer.decoder.attention"
    converter.additive_attention(f"{attention}.attn", f"{attention}.v.weight", "attention", state_size)
