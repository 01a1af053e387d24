"""Converts state dicts from torchvision, timm, MoCo and MoCo-CXR, and finds layers by their PyTorch names."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from jtrain.errors import InputError, nearest
from jtrain.recipes.classify.compat.timm_import import convert_normed_backbone
from jtrain.recipes.classify.config import is_imported
from jtrain.recipes.classify.models.networks import Network
from jtrain.storage.torch_import import StateDictConverter
from jtrain.storage.weights import Weights, check_fit

logger = logging.getLogger(__name__)

_MOCO = "encoder_q."
_HEADS = ("fc", "classifier")


def convert_state_dict(tensors: Weights, expected: Mapping[str, Any], network: Network) -> Weights:
    """Rename and reshape PyTorch tensors to fit the model, whose shapes by path are `expected`.

    The whole backbone must fit, since part of another network is no better a start than random weights.
    """
    if any(name.startswith(_MOCO) for name in tensors):
        # The projection head, the key encoder and the queue serve only MoCo's own training.
        logger.info("This is a MoCo checkpoint. Only the backbone of its query encoder is used.")
        query = {name.removeprefix(_MOCO): x for name, x in tensors.items() if name.startswith(_MOCO)}
        tensors = {name: x for name, x in query.items() if name.partition(".")[0] not in _HEADS}
    if is_imported(network.name):  # A user's module has no PyTorch twin, so its file has Flax's own paths.
        converted = {name.replace("/", "/backbone/", 1): x for name, x in tensors.items()}
    elif network.sizes:
        converted = convert_normed_backbone(tensors)
    else:
        converted = _convert_torchvision(tensors)
    remedy = "Set model.backbone to their network, or to auto if they have a config.json."
    found, wanted = ({path: x for path, x in side.items() if "/backbone/" in path} for side in (converted, expected))
    if not found.keys() & wanted.keys():
        first = next(iter(tensors), "missing")
        raise InputError(f"None of these weights fits {network.name}: the first is {first}. {remedy}")
    check_fit(found, wanted, "The weight file's backbone", f"Are they a {network.name}'s? {remedy}")
    return converted


def _convert_torchvision(tensors: Weights) -> Weights:
    converter = StateDictConverter({_torchvision_name(name): x for name, x in tensors.items()})
    # MoCo-CXR gives a ResNet a head of its own, and leaves ImageNet's inside the backbone, unused.
    if "fc.weight" in tensors and "model.fc.weight" in tensors:
        converter.rest |= {name: x for name, x in tensors.items() if name.startswith("fc.")}
    for head in _HEADS:
        converter.dense(head, "head")
    converter.backbone("backbone/")
    return converter.result()


def _torchvision_name(name: str) -> str:
    """Remove wrappers' prefixes from a name. Old DenseNet files also have `norm.1` where torchvision has `norm1`."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", name.removeprefix("module.").removeprefix("model."))


def frozen_paths(fine_tune: str, paths: Collection[str]) -> set[str]:
    """Return the parameter paths outside the layers that `fine_tune` lists by their PyTorch names."""
    if fine_tune in ("all", "full"):
        return set()
    names = {x: re.sub(r"/(kernel|scale)$", "/weight", x).removeprefix("backbone/").replace("/", ".") for x in paths}
    frozen = set(paths)
    for listed in re.findall(r"[^\s,\[\]'\"]+", fine_tune):
        layer = re.sub(rf"^({'|'.join(_HEADS)})\b", "head", _torchvision_name(listed))
        if not (chosen := {path for path, name in names.items() if f"{name}.".startswith(f"{layer}.")}):
            layers = {name.rsplit(".", depth)[0] for name in names.values() for depth in range(4)}
            raise InputError(f"model.fine_tune: no layer {listed}. The nearest is {nearest(layer, layers)}.")
        frozen -= chosen
    return frozen
