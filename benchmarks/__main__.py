"""python -m benchmarks [NAME...] [--json], or python -m benchmarks survey [GROUP...] [--json]"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import sys
from pathlib import Path

from benchmarks.speed import page
from benchmarks.speed.catalogue import BENCHMARKS, measure
from benchmarks.support.options import PRECISIONS, Options


def survey() -> None:
    from benchmarks.survey import calls, table

    parser = argparse.ArgumentParser("python -m benchmarks survey", description="Time all that a user calls.")
    names = ", ".join(calls.GROUPS)
    parser.add_argument("groups", metavar="GROUP", nargs="*", default=calls.GROUPS, help=f"of {names}; default: all")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each call and size")
    parser.add_argument("--page", default="runs/survey.md", help="gets the table")
    given = parser.parse_args(sys.argv[2:])
    unknown = [name for name in given.groups if name not in calls.GROUPS]
    if unknown:
        parser.error(f"there is no group {unknown[0]}; choose from {names}")
    table.run(given.groups, Path(given.page), given.json)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time jtrain beside its peers.")
    parser.epilog = "python -m benchmarks survey times every command and Python call."
    parser.add_argument(
        "names", metavar="NAME", nargs="*", default=[*BENCHMARKS], help=f"of {', '.join(BENCHMARKS)}; default: all"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON line for each benchmark")
    parser.add_argument("--page", default="runs/benchmarks.md", help="gets the table, and the chart beside it")
    parser.add_argument("--precision", choices=PRECISIONS, default=PRECISIONS[0])
    parser.add_argument("--torch-compile", action="store_true", help="time the peer under torch.compile too")
    parser.add_argument("--offline", action="store_true", help="install nothing; without a peer, time jtrain alone")
    parser.add_argument("--run", help="a trained ocr_print run for ocr_tesseract; by default it trains one, once")
    parser.add_argument("--without-rapidocr", action="store_true", help="leave ocr_page_speed's slowest peer out")
    given = parser.parse_args()
    unknown = [name for name in given.names if name not in BENCHMARKS]
    if unknown:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    options = Options(given.precision, given.torch_compile, given.offline, given.run, given.without_rapidocr)
    # A cached program would hide its compile time, and the peer needs its share of a GPU.
    os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not given.json:
        print(page.HEADER, flush=True)
    by_config: list[str] = []
    for name in given.names:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(measure, name, options).result()
        print(json.dumps(result) if given.json else page.format_row(result), flush=True)
        if name == "input" and not given.json:
            by_config = ["", "Examples for each CPU-second:", "", page.INPUT_HEADER, *page.format_input_rows(result)]
        page.update_page(Path(given.page), result, [*BENCHMARKS])
    for line in by_config:
        print(line)


if __name__ == "__main__":
    if sys.argv[1:2] == ["survey"]:
        survey()
    else:
        main()
