"""torchvision's, timm's, MoCo's and MoCo-CXR's state dicts under jtrain's names."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from jtrain.core.recipe import Weights
from jtrain.core.renaming import Renamer
from jtrain.core.weights import check_fit
from jtrain.errors import InputError, nearest

logger = logging.getLogger(__name__)

_MOCO = "encoder_q."
_HEADS = ("fc", "classifier")


def convert(tensors: Weights, expected: Mapping[str, Any], backbone: str) -> Weights:
    """The backbone must fit whole, since part of another network would be no better a start than none."""
    if any(name.startswith(_MOCO) for name in tensors):
        query = {name.removeprefix(_MOCO): x for name, x in tensors.items() if name.startswith(_MOCO)}
        kept = {name: x for name, x in query.items() if name.partition(".")[0] not in _HEADS}
        logger.info(
            "This is a MoCo checkpoint: its query encoder is taken, and its projection, key encoder and queue "
            "(%d tensors) are left.",
            len(tensors) - len(kept),
        )
        tensors = kept
    renamer = Renamer({_torchvision_name(name): x for name, x in tensors.items()})
    # MoCo-CXR gives a ResNet a head of its own, and leaves ImageNet's inside the backbone, unused.
    if "fc.weight" in tensors and "model.fc.weight" in tensors:
        renamer.rest |= {name: x for name, x in tensors.items() if name.startswith("fc.")}
    for head in _HEADS:
        renamer.dense(head, "head")
    renamer.backbone("backbone/")
    converted = renamer.result()
    found, wanted = ({path: x for path, x in side.items() if "/backbone/" in path} for side in (converted, expected))
    if not found.keys() & wanted.keys():
        raise InputError(
            f"None of these weights fits {backbone}: the first is {next(iter(tensors), 'missing')}. "
            "They must have torchvision's names, and model.backbone must be their network."
        )
    check_fit(found, wanted, "The weight file's backbone", f"Is it a {backbone}? Set model.backbone to its network.")
    return converted


def _torchvision_name(name: str) -> str:
    """Old DenseNet files write `norm.1` for `norm1`."""
    return re.sub(r"(denselayer\d+\.(?:norm|conv))\.(\d)", r"\1\2", name.removeprefix("module.").removeprefix("model."))


def left_out_of(fine_tune: str, paths: Collection[str]) -> set[str]:
    """Return the paths of the weights that are not among `fine_tune`'s layers, which have PyTorch's names."""
    if fine_tune in ("all", "full"):
        return set()
    names = {
        path: re.sub(r"/(kernel|scale)$", "/weight", path).removeprefix("backbone/").replace("/", ".") for path in paths
    }
    frozen = set(paths)
    for typed in re.findall(r"[^\s,\[\]'\"]+", fine_tune):
        layer = re.sub(rf"^({'|'.join(_HEADS)})\b", "head", _torchvision_name(typed))
        if not (chosen := {path for path, name in names.items() if f"{name}.".startswith(f"{layer}.")}):
            layers = {name.rsplit(".", depth)[0] for name in names.values() for depth in range(4)}
            raise InputError(
                f"model.fine_tune: there is no layer {typed}. The nearest is {nearest(layer, sorted(layers))}."
            )
        frozen -= chosen
    return frozen
