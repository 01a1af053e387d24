"""The commands that this recipe adds."""

import argparse
from collections.abc import Callable
from typing import Any

import jtrain


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    features = add(
        "features",
        _features,
        "write ResNet features of CLEVR images, or go on writing them",
        config="clevr_engine_full",
    )
    features.add_argument("images", metavar="IMAGES", help="a folder of images whose names end in their index")
    features.add_argument("output", metavar="FILE", help="such as train_features.h5")


def _features(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.core import runtime
    from jtrain.recipes.clevr.defaults import check_config
    from jtrain.recipes.clevr.extraction import Extractor
    from jtrain.recipes.clevr.stores import number_images

    config = jtrain.get_config(options.config, overrides)
    if config.recipe != "clevr":
        raise jtrain.InputError(f"{options.config} is not a CLEVR config. Leave --config out.")
    check_config(config)
    runtime.start(config)
    Extractor(config.features).write(number_images(options.images), options.output)
