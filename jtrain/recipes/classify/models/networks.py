"""Which backbone a run has: one that the config names, or the one that its pretrained weights describe."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from jtrain.data.formats import hub, text
from jtrain.errors import InputError, nearest
from jtrain.nn.backbone_sizes import BACKBONES, CONVNEXTS, VITS
from jtrain.recipes.classify.config import IMAGENET_DEVIATION, IMAGENET_MEAN


class Network(NamedTuple):
    """A backbone, with the normalisation that its weights expect. A run may store this as its asset `network`."""

    name: str
    """A key of `BACKBONES`, transformers' `vit` or `dinov2`, or the import path of a user's module."""
    sizes: dict[str, Any]
    """The arguments of `Vit` or `Convnext`."""
    mean: list[float]
    deviation: list[float]

    @classmethod
    def named(cls, name: str) -> "Network":
        sizes = (VITS | CONVNEXTS).get(name, {})
        return cls(name, dict(sizes), [*IMAGENET_MEAN], [*IMAGENET_DEVIATION])

    @property
    def is_vit(self) -> bool:
        return "patch" in self.sizes


def has_description(source: str) -> bool:
    """Tell whether weights come with a config.json. One beside a bare file of weights may be about another model."""
    return hub.is_repo_id(source) or os.path.isdir(os.path.expanduser(source))


def read_network(source: str) -> Network:
    """Return the network that a model of timm or transformers describes, given its Hugging Face name or its folder."""
    settings = text.read_json(hub.model_file(source, "config.json"))
    try:
        if "architecture" in settings:
            return _from_timm(source, settings)
        return _from_transformers(source, settings)
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"The config of {source} is neither timm's nor transformers' ({error!r}).") from None


def _from_timm(source: str, settings: Mapping[str, Any]) -> Network:
    name = str(settings["architecture"])
    if name not in BACKBONES:
        raise InputError(
            f"{source} is a {name}, which jtrain does not have. The nearest is {nearest(name, BACKBONES)}. "
            "model.backbone also takes a Flax module of your own."
        )
    _require(source, settings, {"model_args": {}, "global_pool": "token" if name in VITS else "avg"})
    inputs = settings["pretrained_cfg"]
    return Network.named(name)._replace(mean=_channels(inputs["mean"]), deviation=_channels(inputs["std"]))


def _from_transformers(source: str, settings: Mapping[str, Any]) -> Network:
    kind = settings["model_type"]
    if kind not in ("vit", "dinov2"):
        raise InputError(f"{source} is transformers' {kind}. jtrain reads its vit and dinov2, and timm's models.")
    _require(source, settings, {"hidden_act": "gelu", "qkv_bias": True, "num_channels": 3, "use_swiglu_ffn": False})
    width, patch = int(settings["hidden_size"]), int(settings["patch_size"])
    sizes = {
        "width": width,
        "depth": int(settings["num_hidden_layers"]),
        "heads": int(settings["num_attention_heads"]),
        "feedforward": int(settings["intermediate_size"] if kind == "vit" else settings["mlp_ratio"] * width),
        "patch": patch,
        "grid": int(settings["image_size"]) // patch,
        "layer_scale": kind == "dinov2",
        "epsilon": float(settings["layer_norm_eps"]),
        "antialias": False,
    }
    inputs = text.read_json(hub.model_file(source, "preprocessor_config.json"))
    _require(source, inputs, {"do_normalize": True, "do_rescale": True})
    return Network(kind, sizes, _channels(inputs["image_mean"]), _channels(inputs["image_std"]))


def _require(source: str, settings: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Refuse a variant whose weights may fit the plain network, but would give other features in it."""
    for key, value in expected.items():
        if settings.get(key, value) != value:
            raise InputError(f"{source} is a variant that jtrain lacks: its {key} is {settings[key]!r}, not {value!r}.")


def _channels(values: Any) -> list[float]:
    return [float(value) for value in values]
