"""The command line. Each command is one call; JAX is imported only once the arguments have been read."""

import argparse
import gc
import importlib.util
import io
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jtrain.recipes
from jtrain.core.shipped import describe_config, find_config, shipped_configs
from jtrain.errors import InputError, Interrupted, TrainingError

logger = logging.getLogger("jtrain.main")

_OVERRIDE = "--config."
_RESULTS = "predictions.jsonl"


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0, or 2 for a mistake in the input, 1 for a run that cannot go on, and 128 + N after signal N."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Importing and tracing make millions of objects that live on. Walking them so often took a tenth of the start.
    gc.set_threshold(50_000)
    # As under `python -m`, a user's own recipe is found in the working directory. Here it can shadow nothing.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        rest, overrides = _split_overrides(sys.argv[1:] if arguments is None else arguments)
        if (rest and rest[0].startswith("--") and rest[0] != "--help") or (overrides and not rest):
            rest = ["train", *rest]
        if rest[:1] == ["predict"]:
            rest, flags = _split_overrides(rest, "--", but=("--", "--checkpoint", "--help"))
            overrides |= {f"predict.{name}": value for name, value in flags.items()}
        options = _parser().parse_args(rest)
        options.command(options, overrides)
    except (InputError, TrainingError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted.", file=sys.stderr)
        return 128 + (stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    epilog = "--config.KEY=VALUE changes any key of the config, as in --config.data.train=lines.txt."
    parser = argparse.ArgumentParser("jtrain", description="Train and use models. The default is train.", epilog=epilog)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(
        name: str, command: Any, summary: str, on_run: bool = False, config: str | None = None
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.set_defaults(command=command)
        if on_run:
            sub.add_argument("run", metavar="RUN", help="a run folder or an export")
            sub.add_argument("--checkpoint", choices=("best", "latest"), default="best", help="default: best")
        else:
            sub.add_argument(
                "--config",
                required=not config,
                default=config,
                metavar="NAME_OR_PATH",
                help=f"default: {config}" if config else "such as ocr, configs/ocr.py or FILE.yml",
            )
        return sub

    workdir = "the run folder; default: runs/NAME, or runs/NAME-demo on demo data"
    train = add("train", _train, "train a model, or resume a run")
    train.add_argument("--workdir", metavar="RUN", help=workdir)
    train.add_argument("--profile", action="store_true", help="write a JAX profiler trace of a few steps")
    evaluate = add("eval", _evaluate, "print validation metrics as one JSON object", on_run=True)
    evaluate.add_argument("--predictions", metavar="FILE", help=f"for each example's result; default: RUN/{_RESULTS}")
    predict = add("predict", _predict, "print a JSON line for each input", on_run=True)
    predict.add_argument("inputs", metavar="INPUT", nargs="+", help="files or folders")
    predict.epilog = f"--NAME VALUE is short for --config.predict.NAME=VALUE, as in --question TEXT. {epilog}"
    preview = add("preview", _preview, "draw training batches as the model sees them")
    preview.add_argument("--workdir", metavar="RUN", help=workdir)
    importer = add("import", _import, "read the PyTorch original's weights")
    importer.add_argument(
        "weights", metavar="WEIGHTS", nargs="+", help="a .pth or .safetensors file, or one for each network"
    )
    importer.add_argument("--workdir", metavar="RUN", required=True, help="the folder to write")
    export = add("export", _export, "write the weights, config, vocabulary and standalone programs", on_run=True)
    export.add_argument("folder", metavar="FOLDER")
    pack = add("pack", _pack, "write the data as a sharded TFDS data set")
    pack.add_argument("folder", metavar="FOLDER")
    add("show", _show, "print a config with all of its keys")
    summary = "print the shipped configs, with a line each"
    commands.add_parser("list", help=summary, description=summary).set_defaults(command=_list)
    summary = "print a table of several runs, and draw their curves"
    compare = commands.add_parser("compare", help=summary, description=summary, allow_abbrev=False)
    compare.set_defaults(command=_compare)
    compare.add_argument("runs", metavar="RUN", nargs="+")
    compare.add_argument("--metric", help="the validation metric to draw; default: the first run's checkpoint.metric")
    compare.add_argument("--chart", metavar="FILE", default="compare.png", help="a PNG file; default: compare.png")
    for package in pkgutil.iter_modules(jtrain.recipes.__path__):
        # A recipe's `commands` must be as quick to import as this module.
        if importlib.util.find_spec(module := f"jtrain.recipes.{package.name}.commands"):
            importlib.import_module(module).add_commands(add)
    return parser


def _split_overrides(
    arguments: Sequence[str], prefix: str = _OVERRIDE, but: Sequence[str] = ()
) -> tuple[list[str], dict[str, Any]]:
    rest, overrides = [], {}
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith(prefix) or argument.partition("=")[0] in but:
            rest.append(argument)
            continue
        key, has_value, value = argument.removeprefix(prefix).partition("=")
        if not has_value and (value := next(remaining, "--")).startswith("--"):
            raise InputError(f"{argument} has no value. Write {argument}=VALUE.")
        overrides[key] = value
    return rest, overrides


def _workdir(options: argparse.Namespace, config: Any) -> str:
    from jtrain.core.config import training_paths

    return options.workdir or os.path.join("runs", Path(options.config).stem + "-demo" * (not training_paths(config)))


def _load(options: argparse.Namespace, overrides: dict[str, Any]) -> "jtrain.Run":
    run = jtrain.load(options.run, checkpoint=options.checkpoint, overrides=overrides)
    if run.step is not None:
        logger.info("Using the %s checkpoint, step %d.", options.checkpoint, run.step)
    return run


def _print(row: dict[str, Any]) -> None:
    from jtrain.runs.folder import json_line

    print(json_line(row), flush=True)


def _train(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    config = jtrain.get_config(options.config, overrides | ({"profile": True} if options.profile else {}))
    jtrain.train(config, _workdir(options, config))


def _evaluate(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    _print(_load(options, overrides).evaluate(options.predictions or os.path.join(options.run, _RESULTS)))


def _predict(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    failures, first = 0, ""
    for row in _load(options, overrides).stream(options.inputs):
        _print(row)
        if "error" in row:
            failures, first = failures + 1, first or f"{row['input']} {row['error']}"
    if failures:
        # A reason may end in a command, which a full stop would spoil.
        raise InputError(first + f"\n{failures - 1} more inputs failed: see their rows." * (failures > 1))


def _preview(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.core.preview import preview

    config = jtrain.get_config(options.config, overrides)
    print(preview(config, _workdir(options, config)))


def _import(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.core.run import import_weights

    import_weights(jtrain.get_config(options.config, overrides), options.weights, options.workdir)


def _export(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    _load(options, overrides).export(options.folder)


def _pack(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.core.packing import pack

    pack(jtrain.get_config(options.config, overrides), options.folder)


def _show(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.core.config import flatten

    keys, file = flatten(jtrain.get_config(options.config, overrides)), find_config(options.config)
    for line in describe_config(file).splitlines() if file else ():
        print(f"# {line}".rstrip())
    for key in sorted(keys, key=lambda key: ("." in key, key)):
        print(f"{key} = {keys[key]!r}")


def _list(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    _refuse_overrides("list", overrides)
    configs = shipped_configs()
    for name, file in configs.items():
        print(name.ljust(max(map(len, configs)) + 1), describe_config(file).splitlines()[0])


def _compare(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    _refuse_overrides("compare", overrides)
    if not options.chart.lower().endswith(".png"):
        raise InputError(f"--chart is {options.chart}, but must end in .png.")
    from jtrain.core import comparison
    from jtrain.runs.folder import RunFolder

    runs = [*map(comparison.read_run, options.runs)]
    chart, (folder, name) = comparison.draw_chart(runs, options.metric), os.path.split(options.chart)
    print(comparison.tabulate(runs), flush=True)
    print(f"Chart: {RunFolder(folder or '.').write(name, chart)}", file=sys.stderr)


def _refuse_overrides(command: str, overrides: dict[str, Any]) -> None:
    if overrides:
        raise InputError(f"{command} takes no config keys. Leave --config.{next(iter(overrides))} out.")


if __name__ == "__main__":
    sys.exit(main())
