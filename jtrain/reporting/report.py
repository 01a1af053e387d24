"""Writing report.html, a self-contained page with a run's curves, scores, pictures and config."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from jtrain.data.formats.images import encode_png
from jtrain.reporting.console import format_number, is_detail
from jtrain.reporting.logs import Row
from jtrain.reporting.pictures import Gallery
from jtrain.storage.run_folder import RunFolder

_NOT_PLOTTED = {"step", "split", "count", "epoch"}
_COLOURS = {"train": "#7a8ca3", "valid": "#d1495b"}


def write_report(
    folder: RunFolder,
    facts: Mapping[str, str],
    config: Mapping[str, Any],
    rows: Sequence[Row],
    best_step: int | None,
    galleries: Sequence[Gallery],
    gallery_step: int | None,
) -> None:
    """Write the run's report.html, replacing any earlier one.

    `facts` fills the summary table at the top, and `rows` are those of metrics.jsonl. `gallery_step` is the step at
    which the `galleries` were made.
    """
    evaluations = [row for row in rows if row["split"] == "valid"]
    page = _render(
        title=folder.path.name,
        facts=facts,
        config=config,
        evaluations=evaluations,
        metric_names=_metric_names(evaluations, {"step", "split"}),
        best=next((row for row in evaluations if row["step"] == best_step), None),
        curves={name: _plot(rows, name) for name in _metric_names([*evaluations, *rows], _NOT_PLOTTED)},
        galleries=galleries,
        gallery_step=gallery_step,
    )
    folder.write(folder.report_file.name, page)


def render_galleries(title: str, galleries: Sequence[Gallery]) -> bytes:
    """Return a page that has only pictures. A browser can draw their captions in any script."""
    return _render(title=title, facts={}, galleries=galleries)


def _render(**values: Any) -> bytes:
    environment = jinja2.Environment(loader=jinja2.PackageLoader("jtrain.reporting", ""), autoescape=True)
    environment.filters |= {"number": format_number, "png": lambda image: _data_url("image/png", encode_png(image))}
    return environment.get_template("report.html.jinja").render(**values).encode(errors="backslashreplace")


def _metric_names(rows: Sequence[Row], excluded: set[str]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if name.rpartition("/")[2] not in excluded and not is_detail(name)]


def _plot(rows: Sequence[Row], name: str) -> str:
    """Return a metric's training and validation curves as the data URL of an SVG image."""
    figure = Figure(figsize=(3.6, 2.4))
    axes = figure.add_axes((0.18, 0.18, 0.78, 0.74))  # Leaves room above for the exponent of tiny values.
    logged = [row for row in rows if row.get(name) is not None]
    for split, colour in _COLOURS.items():
        if points := [(row["step"], row[name]) for row in logged if row["split"] == split]:
            marker = "o" if split == "valid" or len(points) == 1 else None
            axes.plot(*zip(*points, strict=True), color=colour, marker=marker, markersize=3, label=split)
    style_curves(axes, [row[name] for row in logged if name != "learning_rate"])
    if logged:
        axes.legend(frameon=False, fontsize=8)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return _data_url("image/svg+xml", buffer.getvalue())


def style_curves(axes: Axes, values: Sequence[float]) -> None:
    """Style a plot of `values` against the step. The y axis is logarithmic if they fall more than 20-fold."""
    # Losses and error rates fall by orders of magnitude, and a linear axis would hide the end of the curve.
    if values and min(values) > 0 and values[0] > 20 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel("step", fontsize=8)
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
