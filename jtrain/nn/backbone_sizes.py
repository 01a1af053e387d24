"""The image backbones' sizes, under timm's names. Configs check names against these, without importing JAX."""

from typing import Any

RESNET_BLOCKS = {
    "resnet10": (1, 1, 1, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet50": (3, 4, 6, 3),
    "resnet101": (3, 4, 23, 3),
}

_CONVNEXT_WIDTHS_AND_DEPTHS = {
    "atto": (40, (2, 2, 6, 2)),
    "femto": (48, (2, 2, 6, 2)),
    "pico": (64, (2, 2, 6, 2)),
    "nano": (80, (2, 2, 8, 2)),
    "tiny": (96, (3, 3, 9, 3)),
    "small": (96, (3, 3, 27, 3)),
    "base": (128, (3, 3, 27, 3)),
    "large": (192, (3, 3, 27, 3)),
}
CONVNEXTS: dict[str, dict[str, Any]] = {
    f"convnext_{size}": {"width": width, "depths": depths}
    for size, (width, depths) in _CONVNEXT_WIDTHS_AND_DEPTHS.items()
}
"""The arguments of `Convnext`, by name."""

_VIT_WIDTHS_AND_DEPTHS = {"tiny": (192, 12), "small": (384, 12), "base": (768, 12), "large": (1024, 24)}
_VIT_HEAD_WIDTH = 64
_VIT_VARIANTS: dict[str, dict[str, Any]] = {
    **{
        f"patch{patch}_{side}": {"patch": patch, "grid": side // patch}
        for patch in (8, 14, 16, 32)
        for side in (224, 384)
    },
    "patch14_dinov2": {"patch": 14, "grid": 37, "layer_scale": True},
}
VITS: dict[str, dict[str, Any]] = {
    f"{family}_{size}_{variant}": {"width": width, "depth": depth, "heads": width // _VIT_HEAD_WIDTH, **own}
    for family in ("vit", "deit")
    for size, (width, depth) in _VIT_WIDTHS_AND_DEPTHS.items()
    for variant, own in _VIT_VARIANTS.items()
}
"""The arguments of `Vit`, by name."""

BATCH_NORM_BACKBONES = (*RESNET_BLOCKS, "densenet121")
BACKBONES = (*BATCH_NORM_BACKBONES, *CONVNEXTS, *VITS)
