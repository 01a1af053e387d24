"""The commands that this recipe adds."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import jtrain

_MOST_SAMPLES = 2_000_000


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    features = add(
        "features",
        _features,
        "write ResNet features of CLEVR images, or go on writing them",
        config="clevr_engine_full",
    )
    features.add_argument("images", metavar="IMAGES", help="a folder of images whose names end in their index")
    features.add_argument("output", metavar="FILE", help="such as train_features.h5")
    _add_probe(add("probe", _probe, "find scenes on which a CLEVR model gives a chosen answer", on_run=True))


def _add_probe(probe: argparse.ArgumentParser) -> None:
    def number(name: str, default: float, least: float, most: float, meaning: str) -> None:
        def read(text: str) -> float:
            if not least <= (value := type(default)(text)) <= most:
                raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
            return value

        read.__name__ = type(default).__name__
        probe.add_argument(name, type=read, default=default, metavar="N", help=f"{meaning}; default: {default}")

    probe.add_argument("--question", metavar="TEXT")
    probe.add_argument(
        "--answer", nargs="+", action="extend", required=True, help="one to be given, or two to be torn between"
    )
    probe.add_argument("--program", help="in prefix order, in place of the model's own")
    probe.add_argument("--generator", metavar="RUN", help="writes the program, for a model that has no generator")
    probe.add_argument(
        "--method", choices=("metropolis", "rejection", "best"), default="metropolis", help="default: metropolis"
    )
    number("--confidence", 1.0, 0, 1, "the probability that a single answer should have")
    number("--sigma", 0.05, 0.001, 100, "how far from the goal a scene may be")
    number("--chains", 16, 1, 1024, "how many run side by side")
    number("--steps", 1000, 8, 1_000_000, "of each chain")
    number("--objects", 5, 1, 8, "in each scene")
    number("--seed", 0, 0, 2**31 - 1, "decides every draw")
    probe.add_argument("--without", metavar="SHAPE", action="append", default=[], help="a shape to leave out")
    probe.add_argument("--add-shape", metavar="SHAPE", action="append", default=[], help="one more, such as cone")
    probe.add_argument("--properties", metavar="FILE", help="shapes, colours, materials and sizes, as CLEVR lists them")
    probe.add_argument(
        "--renderer", metavar="MODULE:FUNCTION", help="takes a scene's description, and returns an image"
    )
    probe.add_argument("--output", metavar="FOLDER", help="default: RUN/probe")


def _probe(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    if not ((options.question or "").strip() or options.program):
        raise jtrain.InputError('There is no question. Ask one with --question "How many cubes are there?".')
    if options.chains * options.steps > _MOST_SAMPLES:
        raise jtrain.InputError(f"--chains times --steps may be at most {_MOST_SAMPLES:,}.")
    from jtrain.recipes.clevr.probe import findings, search
    from jtrain.runs.folder import json_line

    probe = search.Search(options, overrides)
    print(json_line(findings.report(probe, probe.sample(), options.output or os.path.join(options.run, "probe"))))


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
