"""The survey's results, as JSON lines or as one Markdown table."""

import compileall
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import ROOT
from benchmarks.support.processor import processor
from benchmarks.survey.calls import SIZES, Timing, survey

_COLUMNS = ("Group", "Call", "Small: cold", "warm", "floor", "Large: cold", "warm", "floor", "Peak GB", "floor")
HEADER = f"| {' | '.join(_COLUMNS)} |\n|---|---|{'--:|' * (len(_COLUMNS) - 2)}"


def format_row(group: str, call: str, by_size: Mapping[str, Timing]) -> str:
    """The memory is that of the largest input that the call was given."""
    cells = [group, f"`{call}`"]
    for size in SIZES:
        timing = by_size.get(size)
        cells += [_seconds(x) for x in (timing.cold, timing.warm, timing.floor)] if timing else [""] * 3
    largest = by_size.get("large") or by_size["small"]
    cells += [f"{x / 1e9:.2f}" for x in (largest.peak_bytes, largest.floor_bytes)]
    return f"| {' | '.join(cells)} |"


def run(groups: Sequence[str], page: Path, as_json: bool) -> None:
    """Print the results as they come, and write the table to `page`."""
    compileall.compile_dir(ROOT / "jtrain", quiet=1)  # As an installed package is.
    lines = [f"Seconds, on {processor()}.", "", HEADER]
    if not as_json:
        print(*lines, sep="\n", flush=True)
    for group in groups:
        by_call: dict[str, dict[str, Timing]] = {}
        for size in SIZES:
            for timing in survey(group, size):
                by_call.setdefault(timing.call, {})[size] = timing
                if as_json:
                    print(json.dumps({"group": group, "size": size} | timing._asdict()), flush=True)
        rows = [format_row(group, call, by_size) for call, by_size in by_call.items()]
        if not as_json:
            print(*rows, sep="\n", flush=True)
        lines += rows
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text("\n".join(lines) + "\n", "utf-8")


def _seconds(value: float) -> str:
    return f"{value:.1f}" if value >= 1 else f"{value:.2f}"
