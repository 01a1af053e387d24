"""report.html: one file with a run's curves, scores, pictures and config."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter
from PIL import Image

from jtrain.runs.console import format_number, is_detail
from jtrain.runs.folder import RunFolder, write_whole
from jtrain.runs.logs import Row
from jtrain.runs.pictures import Gallery

_NOT_PLOTTED = {"step", "split", "count", "epoch"}
_COLOURS = {"train": "#7a8ca3", "valid": "#d1495b"}


def write_report(
    folder: RunFolder,
    facts: Mapping[str, str],
    config: Mapping[str, Any],
    rows: Sequence[Row],
    best_step: int | None,
    galleries: Sequence[Gallery],
    pictured_step: int | None,
) -> None:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("jtrain.runs", ""), autoescape=True)
    environment.filters |= {"number": format_number, "png": _png_address}
    evaluations = [row for row in rows if row["split"] == "valid"]
    page = environment.get_template("report.html.jinja").render(
        title=folder.path.name,
        facts=facts,
        config=config,
        evaluations=evaluations,
        metric_names=_names(evaluations, {"step", "split"}),
        best=next((row for row in evaluations if row["step"] == best_step), None),
        curves={name: _plot(rows, name) for name in _names([*evaluations, *rows], _NOT_PLOTTED)},
        galleries=galleries,
        pictured_step=pictured_step,
    )
    write_whole(folder.report_file, page.encode(errors="backslashreplace"))


def _names(rows: Sequence[Row], left_out: set[str]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if name.rpartition("/")[2] not in left_out and not is_detail(name)]


def _plot(rows: Sequence[Row], name: str) -> str:
    figure = Figure(figsize=(3.6, 2.4))
    axes = figure.add_axes((0.18, 0.18, 0.78, 0.74))  # Tiny values put their power of ten above the axes.
    known = [row for row in rows if row.get(name) is not None]
    for split, colour in _COLOURS.items():
        if points := [(row["step"], row[name]) for row in known if row["split"] == split]:
            marker = "o" if split == "valid" or len(points) == 1 else None
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=3, label=split)
    style_curves(axes, [row[name] for row in known if name != "learning_rate"])
    if known:
        axes.legend(frameon=False, fontsize=8)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return _address("image/svg+xml", buffer)


def style_curves(axes: Axes, values: Sequence[float]) -> None:
    # Losses and error rates fall by orders of magnitude, and it is their tail that a reader wants to see.
    if values and min(values) > 0 and values[0] > 20 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel("step", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _png_address(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return _address("image/png", buffer)


def _address(media_type: str, content: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content.getvalue()).decode()}"
