"""python -m benchmarks [NAME...] [--json]"""

import argparse
import json

from benchmarks import ocr_train

BENCHMARKS = {"ocr_train": ocr_train.run}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time jtrain beside PyTorch.")
    parser.add_argument("names", metavar="NAME", nargs="*", help=f"of {', '.join(BENCHMARKS)}; default: all")
    parser.add_argument("--json", action="store_true", help="print one JSON line for each benchmark")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(BENCHMARKS)}")
    for name in options.names or BENCHMARKS:
        result = {"name": name} | BENCHMARKS[name]()
        table = "\n".join(f"{key:<20} {value}" for key, value in result.items())
        print(json.dumps(result) if options.json else table, flush=True)


if __name__ == "__main__":
    main()
