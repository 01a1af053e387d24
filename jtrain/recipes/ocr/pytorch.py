"""VietOCR's state dict under jtrain's names and layouts."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from jtrain.core.recipe import Weights
from jtrain.errors import InputError

_STACKS = {"encoder": "params/encoder/transformer", "decoder": "params/decoder"}
_DENSE_LAYERS = {"cnn.model.last_conv_1x1": "params/encoder/project", "transformer.fc": "params/output"}
_ATTENTIONS = {"self_attn": "self_attention", "multihead_attn": "cross_attention"}
_LINEARS = {"linear1": "feedforward/expand", "linear2": "feedforward/contract"}
_NORMS = {
    "encoder": ("self_residual", "feedforward/residual"),
    "decoder": ("self_residual", "cross_residual", "feedforward/residual"),
}
_EMBEDDING = "transformer.embed_tgt.weight"


def convert_vietocr(tensors: Weights, depths: Sequence[int], vocabulary_size: int) -> Weights:
    """A tensor that has no place keeps its name, for the caller to report."""
    if _EMBEDDING in tensors and len(tensors[_EMBEDDING]) != vocabulary_size:
        raise InputError(
            f"These weights have {len(tensors[_EMBEDDING])} token ids, and the config's vocabulary gives "
            f"{vocabulary_size} (4 are reserved). Set data.vocabulary to the `vocab` that they were trained with."
        )
    # The position code is computed, not learnt, and the batch count is never read.
    rest = {name: x for name, x in tensors.items() if not name.endswith(("pos_enc.pe", "num_batches_tracked"))}
    converted: Weights = {}

    def move(name: str, path: str, axes: tuple[int, ...] | None = None) -> None:
        if name in rest and (axes is None or len(axes) == rest[name].ndim):
            converted[path] = rest.pop(name) if axes is None else rest.pop(name).transpose(axes)

    def move_dense(name: str, path: str) -> None:
        move(f"{name}.weight", f"{path}/kernel", (1, 0))
        move(f"{name}.bias", f"{path}/bias")

    def move_norm(name: str, path: str) -> None:
        move(f"{name}.weight", f"{path}/scale")
        move(f"{name}.bias", f"{path}/bias")

    for index, layer in _vgg_layers(depths):
        conv, norm = f"cnn.model.features.{index}", f"cnn.model.features.{index + 1}"
        move(f"{conv}.weight", f"params/encoder/backbone/conv_{layer}/kernel", (2, 3, 1, 0))
        move(f"{conv}.bias", f"params/encoder/backbone/conv_{layer}/bias")
        move_norm(norm, f"params/encoder/backbone/norm_{layer}")
        move(f"{norm}.running_mean", f"batch_stats/encoder/backbone/norm_{layer}/mean")
        move(f"{norm}.running_var", f"batch_stats/encoder/backbone/norm_{layer}/variance")
    if (one_by_one := "cnn.model.last_conv_1x1.weight") in rest:
        rest[one_by_one] = rest[one_by_one].reshape(len(rest[one_by_one]), -1)
    for name, path in _DENSE_LAYERS.items():
        move_dense(name, path)
    move(_EMBEDDING, "params/embed/embedding")

    rest = dict(_split_projections(rest))
    for stack, root in _STACKS.items():
        prefix = f"transformer.transformer.{stack}"
        move_norm(f"{prefix}.norm", f"{root}/norm")
        for number in {match[1] for name in rest if (match := re.match(rf"{prefix}\.layers\.(\d+)\.", name))}:
            name, path = f"{prefix}.layers.{number}", f"{root}/layers_{number}"
            for theirs, ours in _ATTENTIONS.items():
                move_dense(f"{name}.{theirs}.out_proj", f"{path}/{ours}/output")
                for part in ("query", "key", "value"):
                    move_dense(f"{name}.{theirs}.{part}", f"{path}/{ours}/{part}")
            for theirs, ours in _LINEARS.items():
                move_dense(f"{name}.{theirs}", f"{path}/{ours}")
            for position, residual in enumerate(_NORMS[stack], 1):
                move_norm(f"{name}.norm{position}", f"{path}/{residual}/norm")
    return converted | rest


def _vgg_layers(depths: Sequence[int]) -> Iterator[tuple[int, str]]:
    """torchvision numbers every convolution, BatchNorm, ReLU and pool in one sequence."""
    for stage, depth in enumerate(depths):
        for layer in range(depth):
            yield 3 * (sum(depths[:stage]) + layer) + stage, f"{stage}_{layer}"


def _split_projections(tensors: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """PyTorch stacks an attention's query, key and value projections in one tensor."""
    for name, tensor in tensors.items():
        attention, is_stacked, kind = name.partition(".in_proj_")
        if is_stacked:
            parts = zip(("query", "key", "value"), np.array_split(tensor, 3), strict=True)
            yield from ((f"{attention}.{part}.{kind}", rows) for part, rows in parts)
        else:
            yield name, tensor
