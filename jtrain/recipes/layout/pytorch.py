"""Text2Scene's and Hugging Face's weights under our names."""

import itertools
import re

import numpy as np

from jtrain.core.recipe import Weights
from jtrain.core.renaming import Renamer
from jtrain.data.vocabulary import UNKNOWN
from jtrain.recipes.layout.model import WORD_VECTORS

_BERT_PREFIX = re.compile(r"^(bert\.|text_encoder\.embedding\.)(?=embeddings\.|encoder\.|pooler\.)")
_NOT_BERTS_ENCODER = re.compile(r"^(cls|classifier|qa_outputs)\.|\.position_ids$")
_CELL = "what_decoder.rnn.cell00"


def has_gru(tensors: Weights) -> bool:
    return any(name.startswith("text_encoder.rnn.") for name in tensors)


def convert(tensors: Weights) -> Weights:
    """Take a whole model with either text encoder, or BERT alone."""
    renamer = Renamer({_plain_name(name): x for name, x in tensors.items() if not _NOT_BERTS_ENCODER.search(name)})
    (_move_gru if has_gru(tensors) else _move_bert)(renamer)
    renamer.move("image_encoder.conv1.weight", "params/canvas/stem", (2, 3, 1, 0))
    for index, (block, conv) in enumerate(itertools.product((1, 2), repeat=2)):
        renamer.conv(f"image_encoder.layer{block}.0.conv{conv}", f"canvas/convs_{index}")
    renamer.conv("image_encoder.layer2.0.downsample.0", "canvas/shortcut")
    _move_cell(renamer)
    for part in ("what", "where"):
        renamer.move(f"{part}_decoder.attention.linear_in.weight", f"params/{part}/words/kernel")
        renamer.conv(f"{part}_decoder.spatial_attn.0", f"{part}/cells/hidden")
        renamer.conv(f"{part}_decoder.spatial_attn.2", f"{part}/cells/score")
    renamer.dense("what_decoder.decoder.0", "what/hidden")
    renamer.dense("what_decoder.decoder.2", "what/output")
    for index in range(4):
        renamer.conv(f"where_decoder.decoder.{2 * index}", f"where/convs_{index}")
    return renamer.result()


def _plain_name(name: str) -> str:
    """The first BERT checkpoints name a norm's weights as TensorFlow did."""
    return _BERT_PREFIX.sub("", name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _move_gru(renamer: Renamer) -> None:
    name = "text_encoder.embedding.weight"
    if name in renamer.rest and renamer.rest[name].ndim == 2 and len(renamer.rest[name]) >= UNKNOWN:
        renamer.rest[name] = np.insert(renamer.rest[name], UNKNOWN, 0, 0)  # The original reserves one id fewer.
        renamer.move(name, WORD_VECTORS)
    renamer.both_ways("text_encoder.rnn", "text")


def _move_bert(renamer: Renamer) -> None:
    for theirs, ours in (("word", "words"), ("position", "positions"), ("token_type", "segments")):
        renamer.move(f"embeddings.{theirs}_embeddings.weight", f"params/text/bert/{ours}/embedding")
    renamer.norm("embeddings.LayerNorm", "text/bert/norm")
    renamer.dense("pooler.dense", "text/bert/pooler")
    for layer in {match[1] for name in renamer.rest if (match := re.match(r"encoder\.layer\.(\d+)\.", name))}:
        name, path = f"encoder.layer.{layer}", f"text/bert/layers_{layer}"
        for part in ("query", "key", "value"):
            renamer.dense(f"{name}.attention.self.{part}", f"{path}/attention/{part}")
        renamer.dense(f"{name}.attention.output.dense", f"{path}/attention/output")
        renamer.norm(f"{name}.attention.output.LayerNorm", f"{path}/attention_residual/norm")
        renamer.dense(f"{name}.intermediate.dense", f"{path}/expand")
        renamer.dense(f"{name}.output.dense", f"{path}/contract")
        renamer.norm(f"{name}.output.LayerNorm", f"{path}/residual/norm")


def _move_cell(renamer: Renamer) -> None:
    """The original convolves the input and the state together for two gates. Ours has all gates of each in one."""
    rest = renamer.rest
    names = [f"{_CELL}.conv{number}.{kind}" for kind in ("weight", "bias") for number in (1, 2, 3)]
    if [rest[name].ndim for name in names if name in rest] != [4, 4, 4, 1, 1, 1]:
        return
    gates, new_input, new_state, gate_bias, input_bias, state_bias = (rest[name] for name in names)
    inputs = new_input.shape[1]
    if (gates[:, :inputs].shape[1:], gates[:, inputs:].shape[1:]) != (new_input.shape[1:], new_state.shape[1:]):
        return
    for name in names:
        del rest[name]
    rest["input.weight"] = np.concatenate([gates[:, :inputs], new_input])
    rest["input.bias"] = np.concatenate([gate_bias, input_bias])
    rest["state.weight"], rest["state.bias"] = np.concatenate([gates[:, inputs:], new_state]), state_bias
    renamer.conv("input", "rnn/input")
    renamer.move("state.weight", "params/rnn/state_kernel", (2, 3, 1, 0))
    renamer.move("state.bias", "params/rnn/state_bias")
