"""Pictures: curves for the report, examples for the preview, and class activation maps for predictions."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image
from scipy import special

from jtrain.data.source import Example
from jtrain.recipes.classify.data.dataset import POSITIVE, UNCERTAIN
from jtrain.recipes.classify.metrics import Cases
from jtrain.reporting.console import format_number
from jtrain.reporting.pictures import Picture

_LINE, _GUIDE = "#d1495b", "#a9b4c2"
_MIN_MAP_SIZE = 256


def draw_task(name: str, cases: Cases, scores: Mapping[str, float]) -> Picture:
    """Draw one task's ROC, precision-recall and calibration curves.

    The black dots mark the decision threshold. The dashed lines show chance, or perfect calibration.
    """
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from sklearn import calibration, metrics

    figure = Figure(figsize=(6.4, 2.2), dpi=150)
    roc, precision_recall, calibrated = panels = figure.subplots(1, 3)
    figure.subplots_adjust(0.07, 0.19, 0.99, 0.89, wspace=0.36)
    titles = (
        ("ROC", "false positive rate", "recall"),
        ("Precision-recall", "recall", "precision"),
        ("Calibration", "probability", "share positive"),
    )
    for axes, (title, x_label, y_label) in zip(panels, titles, strict=True):
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
        axes.set_title(title, fontsize=9)
        axes.set_xlabel(x_label, fontsize=8, labelpad=1)
        axes.set_ylabel(y_label, fontsize=8, labelpad=1)
        axes.tick_params(labelsize=7)
        axes.spines[["top", "right"]].set_visible(False)
    if cases.can_rank:
        probabilities = special.expit(cases.logits.astype(float))
        roc.plot(*metrics.roc_curve(*cases)[:2], color=_LINE)
        roc.plot((probabilities[~cases.truth] >= scores["threshold"]).mean(), scores["recall"], "o", color="k", ms=4)
        precision_recall.step(*metrics.precision_recall_curve(*cases)[1::-1], color=_LINE, where="post")
        precision_recall.plot(scores["recall"], scores["precision"], "o", color="k", ms=4)
        observed, predicted = calibration.calibration_curve(cases.truth, probabilities, n_bins=10, strategy="quantile")
        calibrated.plot(predicted, observed, "o-", color=_LINE, ms=3)
        for axes, ends in zip(panels, ((0, 1), (cases.truth.mean(),) * 2, (0, 1)), strict=True):
            axes.plot((0, 1), ends, "--", color=_GUIDE, linewidth=1, zorder=0)
    shown = {key: format_number(round(float(value), 3)) for key, value in scores.items()}
    captions = {
        "Task": f"{name}\n{scores['positives']} of {len(cases.truth)} positive",
        "Ranking": "AUROC {auroc}\n({auroc_low} to {auroc_high})\nAP {auprc}\nlog loss {log_loss}".format_map(shown),
        "Decisions": "from {threshold}\nF1 {f1}\nprecision {precision}\nrecall {recall}".format_map(shown),
    }
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Picture(Image.frombytes("RGBA", size, pixels).convert("RGB"), captions)


def draw_example(example: Example, tasks: Sequence[str]) -> Picture:
    """Show an example with its positive labels. An uncertain label is followed by a question mark."""
    marks = {POSITIVE: "", UNCERTAIN: "?"}
    found = [
        task + marks[label] for task, label in zip(tasks, example["labels"].tolist(), strict=True) if label in marks
    ]
    return Picture(Image.fromarray(example["image"]), {"Labels": ", ".join(found) or "none"})


def draw_map(pixels: UInt8[np.ndarray, "h w 3"], activations: Float[np.ndarray, "rows columns"]) -> Image.Image:
    """Overlay a class activation map on its image, colouring only the places whose log-odds favour the task.

    The usual min-max scaling would highlight some place even in an image with no evidence for the task.
    """
    import matplotlib

    size = (max(len(pixels), _MIN_MAP_SIZE),) * 2
    heat = Image.fromarray((activations / max(activations.max(), 1)).astype(np.float32))
    shares = np.asarray(heat.resize(size, Image.Resampling.BILINEAR)).clip(0, 1)
    colours = Image.fromarray(matplotlib.colormaps["autumn"](shares, bytes=True)[..., :3])
    opacity = Image.fromarray((150 * np.sqrt(shares)).astype(np.uint8))
    return Image.composite(colours, Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC), opacity)
