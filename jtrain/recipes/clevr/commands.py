"""The commands `jtrain features` and `jtrain probe`. They import their code late, so that `--help` stays quick."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import jtrain
from jtrain.commands.output import print_row

_MAX_SAMPLES = 2_000_000


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    """Register the two commands."""
    features = add(
        "features",
        _features,
        "write ResNet features of CLEVR images, or go on writing them",
        config="clevr_engine_full",
    )
    features.add_argument("images", metavar="IMAGES", help="a folder of images whose names end in their index")
    features.add_argument("output", metavar="FILE", help="such as train_features.h5")
    probe = add("probe", _probe, "find scenes on which a CLEVR model gives a chosen answer", on_run=True)
    _add_probe_flags(probe.add_argument)


def _add_probe_flags(flag: Callable[..., Any]) -> None:
    def number(name: str, default: float, least: float, most: float, meaning: str) -> None:
        def parse(text: str) -> float:
            if not least <= (value := type(default)(text)) <= most:
                raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
            return value

        parse.__name__ = type(default).__name__
        flag(name, type=parse, default=default, metavar="N", help=f"{meaning}; default: {default}")

    flag("--question", metavar="TEXT")
    flag("--answer", nargs="+", action="extend", required=True, help="one to be given, or two to be torn between")
    flag("--program", help="in prefix order, in place of the model's own")
    flag("--generator", metavar="RUN", help="writes the program, for a model that has no generator")
    methods = "metropolis", "tempering", "rejection", "best"
    flag("--method", choices=methods, default="metropolis", help="default: metropolis")
    number("--confidence", 1.0, 0, 1, "the probability that a single answer should have")
    number("--sigma", 0.05, 0.001, 100, "how far from the goal a scene may be")
    number("--chains", 16, 1, 1024, "how many run side by side")
    number("--steps", 1000, 8, 1_000_000, "of each chain")
    number("--objects", 5, 1, 8, "in each scene")
    number("--seed", 0, 0, 2**31 - 1, "decides every draw")
    flag("--without", metavar="SHAPE", action="append", default=[], help="a shape to leave out")
    flag("--add-shape", metavar="SHAPE", action="append", default=[], help="one more, such as cone")
    flag("--properties", metavar="FILE", help="shapes, colours, materials and sizes, as CLEVR lists them")
    flag("--renderer", metavar="MODULE:FUNCTION", help="takes a scene's description, and returns an image")
    flag("--output", metavar="FOLDER", help="default: RUN/probe")


def _probe(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    if not ((options.question or "").strip() or options.program):
        raise jtrain.InputError('There is no question. Ask one with --question "How many cubes are there?".')
    if options.chains * options.steps > _MAX_SAMPLES:
        raise jtrain.InputError(f"--chains times --steps may be at most {_MAX_SAMPLES:,}.")
    from jtrain.recipes.clevr.probe import report, search
    from jtrain.storage.outputs import OutputFolder

    probe = search.Search(options, overrides)
    folder = OutputFolder(options.output or os.path.join(options.run, "probe"), None)
    print_row(report.report(probe, probe.sample(), folder))


def _features(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.recipes.clevr.data.features import FeatureExtractor
    from jtrain.recipes.clevr.data.images import images_by_index
    from jtrain.recipes.clevr.recipe import ClevrRecipe
    from jtrain.storage.output_file import NamedFile

    # The file is too large to write whole. It is filled in place, and never replaced: it names what it was made from.
    file = NamedFile(options.output, "file")
    if file.is_stream or "://" in file.target:
        raise jtrain.InputError(f"{file} is not a local file, and the features are written in place. Name a file.")
    config = jtrain.get_config(options.config, overrides)
    if config.recipe != "clevr":
        raise jtrain.InputError(f"{options.config} is not a CLEVR config. Leave --config out.")
    settings = ClevrRecipe(config).settings
    extractor = FeatureExtractor(settings.features, settings.data.workers, settings.data.cache_gb)
    extractor.write(images_by_index(os.path.expanduser(options.images)), os.path.realpath(file.target))
