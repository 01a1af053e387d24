"""Converts the weights of a ViT or a ConvNeXt, from timm or transformers."""

import re

import numpy as np

from jtrain.storage.torch_import import StateDictConverter
from jtrain.storage.weights import Weights

# From transformers' names to timm's, applied in order.
_RENAMES = (
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.attention\.output\.dense", ".attn.proj"),
    (r"\.intermediate\.dense", ".mlp.fc1"),
    (r"\.output\.dense", ".mlp.fc2"),
    (r"\.layernorm_before", ".norm1"),
    (r"\.layernorm_after", ".norm2"),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"^layernorm", "norm"),
    (r"^(classifier|head\.fc)\.", "head."),
)
# These serve only the pretraining's own task.
_UNUSED = re.compile(r"(embeddings\.)?mask_token|pooler\.")
_PATCH_PROJECTION = re.compile(r"patch_embed\.proj|stem\.0|stages\.\d\.downsample\.1")


def convert_normed_backbone(tensors: Weights) -> Weights:
    """Return the backbone's weights and any head's. A tensor that is not known is reported later, by its name."""
    renamed = {_timm_name(name): x for name, x in tensors.items()}
    converter = StateDictConverter(_stack_projections({x: renamed[x] for x in renamed if not _UNUSED.match(x)}))
    converter.dense("head", "head")
    for name, tensor in dict(converter.rest).items():
        layer, _, kind = name.rpartition(".")
        path = f"backbone/{layer}"
        if kind not in ("weight", "bias"):
            converter.move(name, f"params/backbone/{name}")
        elif kind == "bias":
            converter.move(name, f"params/{path}/bias")
        elif tensor.ndim == 1:
            converter.norm(layer, path)
        elif layer.endswith("conv_dw") and tensor.shape[1:2] == (1,):
            converter.rest[name] = tensor[:, 0]
            converter.move(name, f"params/{path}/kernel", (1, 2, 0))
        else:
            if _PATCH_PROJECTION.fullmatch(layer):
                converter.rest[name] = np.moveaxis(tensor, 1, -1).reshape(len(tensor), -1)
            converter.dense(layer, path)
    return converter.result()


def _timm_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _stack_projections(tensors: Weights) -> Weights:
    """transformers keeps the query, key and value apart, and timm in one layer."""
    tensors = dict(tensors)
    for query in [name for name in tensors if ".attn.query." in name]:
        parts = [query.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
        if all(part in tensors and tensors[part].shape == tensors[query].shape for part in parts):
            tensors[query.replace(".query.", ".qkv.")] = np.concatenate([tensors.pop(part) for part in parts])
    return tensors
