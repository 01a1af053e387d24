"""The image classifier."""

import inspect
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float
from natsort import natsorted

from jtrain.errors import InputError
from jtrain.nn.layers.backbones import Densenet121, Resnet
from jtrain.nn.layers.convnext import Convnext
from jtrain.nn.layers.vit import Vit
from jtrain.recipes.classify.config import ClassifyConfig, is_imported
from jtrain.recipes.classify.models.networks import Network
from jtrain.user_code import import_named

# A transformer's block or a convolutional network's stage. DenseNet's transition counts with the block before it.
_LAYER = re.compile(r"backbone/(?:blocks\.|stages\.|layer|features\.denseblock|features\.transition)(\d+)\.")
_AFTER_THE_LAYERS = re.compile(r"head/|backbone/(norm|head\.norm|features\.norm5)/")


class Classification(NamedTuple):
    """What the classifier computes for a batch."""

    logits: Float[Array, "b outputs"]
    features: Float[Array, "b d"]
    maps: Float[Array, "b rows columns outputs"] | None
    """The class activation maps, whose spatial means are the logits. A backbone that gives vectors has none."""


class Classifier(nn.Module):
    """A backbone, global average pooling of any maps, and a linear head that is initialised as in PyTorch."""

    backbone: nn.Module
    outputs: int

    def setup(self) -> None:
        self.head = nn.Dense(self.outputs, kernel_init=nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"))

    def __call__(self, images: Float[Array, "b h w 3"], mask: Bool[Array, " b"], *, training: bool) -> Classification:
        """`mask` is false on padded rows, which BatchNorm leaves out of its statistics."""
        offered = {"mask": mask, "training": training, "train": training, "deterministic": not training}
        x = self.backbone(images, **_taken_by(self.backbone.__call__, offered))
        if not isinstance(x, Array) or x.ndim not in (2, 4) or len(x) != len(images):
            raise InputError("model.backbone must return one array: [batch, features] or [batch, h, w, channels].")
        x = x.astype(jnp.float32)
        if x.ndim == 2:
            return Classification(self.head(x), x, None)
        features = x.mean((1, 2))
        return Classification(self.head(features), features, self.head(x))


def build_backbone(network: Network, settings: ClassifyConfig) -> nn.Module:
    model = settings.model
    common: dict[str, Any] = {"dtype": jnp.dtype(settings.precision), "remat": settings.remat}
    common["drop_path"] = model.drop_path
    if is_imported(model.backbone):
        return _users_backbone(model.backbone, common)
    if network.is_vit:
        return Vit(**network.sizes, **common)
    if network.sizes:
        return Convnext(network.sizes["width"], depths=tuple(network.sizes["depths"]), **common)
    if network.name != "densenet121":
        return Resnet(model.width, kind=network.name, **common)
    if model.drop_path:
        raise InputError("DenseNet has no residual branches to drop. Set model.drop_path to 0.")
    return Densenet121(model.width, **common)


def layer_depths(paths: Collection[str]) -> dict[str, int]:
    """Number the layers from the input, for `optimizer.layer_decay`. A user's backbone is one layer below the head."""
    layers = {path: match[1] for path in paths if (match := _LAYER.match(path))}
    depths = {layer: depth for depth, layer in enumerate(natsorted(set(layers.values())), 1)}
    outside = {path: len(depths) + 1 if _AFTER_THE_LAYERS.match(path) else 0 for path in paths}
    return outside | {path: depths[layer] for path, layer in layers.items()}


def _users_backbone(name: str, offered: dict[str, Any]) -> nn.Module:
    make = import_named("backbone", name)
    taken = _taken_by(make, offered) if callable(make) else {}
    if offered["drop_path"] and "drop_path" not in taken:
        raise InputError(f"model.drop_path is set, but {name} has no argument drop_path.")
    try:
        module = make(**taken)
    except TypeError as error:
        raise InputError(f"model.backbone is {name}, which cannot be made without arguments: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"model.backbone is {name}, but must be a Flax linen module, or a function that returns one.")
    return module


def _taken_by(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in arguments.items() if name in inspect.signature(function).parameters}
