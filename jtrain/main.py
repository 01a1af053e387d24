"""The command line. Each command imports its code when it runs, so that `--help` and `list` do not wait for JAX."""

import argparse
import atexit
import contextlib
import gc
import importlib.util
import io
import logging
import os
import pkgutil
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jtrain.recipes
from jtrain import user_code
from jtrain.commands.flags import complete_switches, split_overrides
from jtrain.commands.output import drop_unwritable_output, print_message, print_result, print_row
from jtrain.config.files import describe_config, find_run, shipped_configs
from jtrain.errors import InputError, Interrupted, TrainingError
from jtrain.runtime import memory, plugins
from jtrain.storage import pretrained

logger = logging.getLogger("jtrain.main")

_TRUST_CODE = "--trust-code"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code.

    That is 0 for success, 2 for a mistake in the input, 1 for a run that cannot go on, and 128 + N after signal N.
    """
    if arguments is None:
        _restart_in_utf8_mode()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Importing and tracing make millions of long-lived objects. Collecting as often as usual took a tenth of start-up.
    gc.set_threshold(50_000, 50)
    atexit.register(gc.freeze)  # Otherwise Python would collect them all on its way out.
    try:
        _search_working_directory()
        plugins.keep_newest_cuda()
        given = list(sys.argv[1:] if arguments is None else arguments)
        end = given.index("--") if "--" in given else len(given)
        given, literal = given[:end], given[end:]
        with (
            contextlib.nullcontext() if given[:1] == ["check"] else plugins.skipping_idle_cuda(),
            memory.explaining("running the command"),
            _trusting(given),
        ):
            _run([x for x in given if x != _TRUST_CODE], literal)
    except (InputError, TrainingError) as error:
        print_message(f"Error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        print_message(str(stop) or "Interrupted.")
        return 128 + (stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT)
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        return 1
    finally:
        drop_unwritable_output()
    return 0


def _restart_in_utf8_mode() -> None:
    """In the C locale, Python cannot open a file by a name that is not ASCII, and TensorStore fails on such a path."""
    if sys.getfilesystemencoding() == "ascii":
        command = [sys.executable, "-X", "utf8", *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONUTF8": "1"})  # The variable is for data workers.


def _search_working_directory() -> None:
    try:
        user_code.search_working_directory()
    except FileNotFoundError:
        raise InputError("The working directory has been deleted. Change to a folder that exists.") from None


def _trusting(given: list[str]) -> contextlib.AbstractContextManager[None]:
    if _TRUST_CODE not in given:
        return contextlib.nullcontext()
    from jtrain.config.trust import trusting

    return trusting(True)


def _run(given: list[str], literal: list[str]) -> None:
    """Run the command that the arguments name. `literal` has those from `--` on, none of which is a flag."""
    rest, overrides = split_overrides(complete_switches(given) if given[:1] == ["predict"] else given)
    if (rest and rest[0].startswith("--") and rest[0] != "--help") or (overrides and not rest):
        rest = ["train", *rest]
    if rest[:1] == ["predict"]:
        rest, flags = split_overrides(rest, "--", but=("--checkpoint", "--average", "--with", "--ensemble", "--help"))
        overrides |= {f"predict.{name}": value for name, value in flags.items()}
    options = _parser().parse_args(rest + literal)
    with contextlib.ExitStack() as stack:
        if options.command not in (_train, _check):
            needs_device = options.command not in (_preview, _import, _export, _pack, _show)
            stack.enter_context(plugins.beside_a_trainer(needs_device))
        if options.command in (_train, _evaluate, _predict):
            _check_config(options, overrides)
        if options.command not in (_list, _check):
            stack.enter_context(_tuned_process())
        options.command(options, overrides)


def _parser() -> argparse.ArgumentParser:
    epilog = "--config.KEY=VALUE changes any key of the config, as in --config.data.train=lines.txt."
    parser = argparse.ArgumentParser("jtrain", description="Train and use models. The default is train.", epilog=epilog)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_trust_flag(sub: argparse.ArgumentParser) -> None:
        # It is declared for the help alone. `main` takes it out, since parsing may already open a run.
        sub.add_argument(_TRUST_CODE, action="store_true", help="let a run or an export import code that came with it")

    def add(
        name: str, command: Any, summary: str, on_run: bool = False, config: str | None = None
    ) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        sub.set_defaults(command=command)
        add_trust_flag(sub)
        if on_run:
            sub.add_argument("run", metavar="RUN", help="a run folder, an export, or the pretrained latin_print")
            sub.add_argument("--checkpoint", default="best", help="best, latest or a step; default: best")
            sub.add_argument("--average", type=int, metavar="K", help="use the mean of the best K checkpoints")
        else:
            sub.add_argument(
                "--config",
                required=not config,
                default=config,
                metavar="NAME_OR_PATH",
                help=f"default: {config}" if config else "such as ocr, configs/ocr.py, FILE.yml or a run folder",
            )
        return sub

    def add_ensemble_flags(sub: argparse.ArgumentParser) -> None:
        others = "average the probabilities with those of this run or RUN@STEP; it may be repeated"
        sub.add_argument("--with", dest="others", action="append", default=[], metavar="RUN", help=others)
        best = "average the probabilities of each run's best K checkpoints"
        sub.add_argument("--ensemble", type=int, metavar="K", help=best)

    workdir = "the run folder; default: runs/NAME, or runs/NAME-demo on demo data"
    train = add("train", _train, "train a model, or resume a run")
    train.add_argument("--workdir", metavar="RUN", help=workdir)
    profile = "write a JAX profiler trace of these steps, such as 100:110; default: five early ones"
    train.add_argument("--profile", nargs="?", const=True, metavar="FROM:TO", help=profile)
    evaluate = add("eval", _evaluate, "print validation or test metrics as one JSON object", on_run=True)
    add_ensemble_flags(evaluate)
    evaluate.add_argument("--split", choices=("valid", "test"), default="valid", help="default: valid")
    evaluate.add_argument(
        "--predictions", metavar="FILE", help="for each example's result; default: RUN/predictions.jsonl"
    )
    predict = add("predict", _predict, "print a JSON line for each input", on_run=True)
    add_ensemble_flags(predict)
    predict.add_argument("inputs", metavar="INPUT", nargs="+", help="files or folders")
    predict.epilog = f"--NAME VALUE is short for --config.predict.NAME=VALUE; a boolean needs no value. {epilog}"
    preview = add("preview", _preview, "draw training batches as the model sees them")
    preview.add_argument("--workdir", metavar="RUN", help=workdir)
    importer = add("import", _import, "read the original program's weights")
    weights = "a .pth or .safetensors file, or one for each network; for PP-OCRv6, an ONNX file, folder or Hub name"
    importer.add_argument("weights", metavar="WEIGHTS", nargs="+", help=weights)
    importer.add_argument("--workdir", metavar="RUN", required=True, help="the folder to write")
    export = add("export", _export, "write the weights, config, vocabulary and standalone programs", on_run=True)
    export.add_argument("folder", metavar="FOLDER")
    pack = add("pack", _pack, "write the data as a sharded TFDS data set")
    pack.add_argument("folder", metavar="FOLDER")
    check = add("check", _check, "compile the steps for absent hardware, and print what they need and do")
    check.add_argument("--target", required=True, help="h100, h200, a100, cpu, or a TPU topology such as v5e:4x4")
    check.add_argument("--devices", type=int, metavar="N", help="default: 1, or all of a TPU topology")
    check.add_argument("--step", action="append", default=[], help="train, eval, infer or refresh; default: all")
    add("show", _show, "print every key of a config, with its value and meaning")
    summary = "print the shipped configs, with a line each"
    commands.add_parser("list", help=summary, description=summary).set_defaults(command=_list)
    summary = "print a table of several runs, and draw their curves"
    compare = commands.add_parser("compare", help=summary, description=summary, allow_abbrev=False)
    compare.set_defaults(command=_compare)
    add_trust_flag(compare)
    compare.add_argument("runs", metavar="RUN", nargs="+")
    compare.epilog = (
        "With --split or any --config.KEY=VALUE, such as --config.data.valid=DATA, each run is scored anew."
    )
    compare.add_argument("--split", choices=("valid", "test"), help="the data to score; default: the logged scores")
    compare.add_argument("--metric", help="the validation metric to draw; default: the first run's checkpoint.metric")
    compare.add_argument("--chart", metavar="FILE", help="a PNG file; default: compare.png")
    for package in pkgutil.iter_modules(jtrain.recipes.__path__):
        # A recipe's `commands` must be as quick to import as this module.
        if importlib.util.find_spec(module := f"jtrain.recipes.{package.name}.commands"):
            importlib.import_module(module).add_commands(add)
    return parser


def _check_config(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    """Report a mistaken key before JAX is imported. A config file is run only here, and kept as `options.checked`."""
    from jtrain.runtime.messages import show_messages
    from jtrain.storage.run_folder import RunFolder

    with show_messages():
        if options.command is _train:
            profile = {"profile": options.profile} if options.profile else {}
            options.checked = _config_with_data(options, overrides | profile)
        else:
            jtrain.get_config(RunFolder.for_reading(options.run).read_record().config, overrides)


def _config_with_data(options: argparse.Namespace, overrides: dict[str, Any]) -> Any:
    """Return the config of a command that reads the training data."""
    from jtrain.config.loading import require_exports_data, resolve_config

    config = resolve_config(options.config, overrides)
    require_exports_data(options.config, config)
    _ = config.settings  # Making them checks the keys against each other.
    return config


def _tuned_process() -> contextlib.AbstractContextManager[None]:
    from PIL import Image

    from jtrain.runtime import process

    # jtrain's own limit on an image's size is lower than Pillow's, and gives an error.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    return process.tuned_process()


def _workdir(options: argparse.Namespace, config: Any) -> str:
    name = Path(options.config).stem + ("" if config.training_paths else "-demo")
    return options.workdir or find_run(options.config) or os.path.join("runs", name)


def _train(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    jtrain.train(options.checked, _workdir(options, options.checked))


def _evaluate(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.commands.opening import open_members
    from jtrain.storage.output_file import NamedFile, OutputFile
    from jtrain.storage.outputs import default_rows_file
    from jtrain.storage.run_folder import RunFolder

    results: OutputFile | None = None
    if options.predictions:
        results = NamedFile(options.predictions, "--predictions")
        results.check()
    # A pretrained model's folder is part of the package, and an ensemble's results are not those of its first run.
    elif not (pretrained.is_named(options.run) or options.others or options.ensemble):
        results = default_rows_file(RunFolder.for_reading(options.run))
    print_row(open_members(options, overrides).evaluate(results, split=options.split))


def _predict(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from tqdm import tqdm

    from jtrain.commands.opening import open_members
    from jtrain.evaluation.prediction import PlainRow, name_input

    failures, first = 0, ""
    for row in open_members(options, overrides).stream(options.inputs):
        # On a terminal, a progress bar has to make way.
        with tqdm.external_write_mode() if sys.stdout.isatty() else contextlib.nullcontext():
            if not isinstance(row, PlainRow):
                print_row(row)
            elif row.plain is not None:
                print_result(row.plain)
        if "error" in row:
            failures, first = failures + 1, first or f"{name_input(row)} {row['error']}"
    if failures:
        # No full stop is added, since the cause may end in a command to copy.
        raise InputError(f"{first}\n{failures - 1} more inputs failed: see their rows." if failures > 1 else first)


def _preview(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.commands.preview import preview

    config = _config_with_data(options, overrides)
    print_result(preview(config, _workdir(options, config)))


def _import(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.commands.import_weights import import_weights

    import_weights(jtrain.get_config(options.config, overrides), options.weights, options.workdir)


def _export(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.commands.opening import open_run

    open_run(options.run, options, overrides).export(options.folder)


def _pack(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.commands.pack import pack

    pack(_config_with_data(options, overrides), options.folder)


def _check(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.commands.check import check
    from jtrain.runtime.targets import find_target

    # The target comes first. A user's config may start JAX, and a tuned process would not load the GPU compiler.
    target = find_target(options.target, options.devices)
    with _tuned_process():
        config = jtrain.get_config(options.config, overrides)
        print_row({"target": options.target} | check(config, target, options.step))


def _show(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.commands.show import show

    print_result("\n".join(show(options.config, overrides)))


def _list(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    if overrides:
        raise InputError(f"list takes no config keys. Leave --config.{next(iter(overrides))} out.")
    configs = shipped_configs()
    for name, file in configs.items():
        print_result(name.ljust(max(map(len, configs)) + 2) + describe_config(file).splitlines()[0])


def _compare(options: argparse.Namespace, overrides: dict[str, Any]) -> None:
    from jtrain.commands.compare import chart_file, draw_chart, read_run, score_run, tabulate

    file = chart_file(options.chart)
    if overrides or options.split:
        split: Any = options.split or (
            "test" if "data.test" in overrides and "data.valid" not in overrides else "valid"
        )
        runs = [score_run(name, overrides, split) for name in options.runs]
    else:
        runs = [*map(read_run, options.runs)]
    trained = [run for run in runs if run.rows]
    chart = draw_chart(trained, options.metric) if trained else None
    print_result(tabulate(runs))
    if chart:
        print_message(f"Chart: {file.write(chart)}")


if __name__ == "__main__":
    sys.exit(main())
