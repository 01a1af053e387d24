"""What a probe found: a table of samples, a sheet of pictures and a summary."""

import contextlib
import csv
import io
import json
import logging

import jax
import numpy as np
from PIL import Image

from jtrain.contract.recipe import Row
from jtrain.data.formats.images import encode_png
from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.data import symbolic
from jtrain.recipes.clevr.data.synthetic import scenes
from jtrain.recipes.clevr.probe import samplers
from jtrain.recipes.clevr.probe.search import Search
from jtrain.reporting.pictures import Gallery, Picture, draw_contact_sheet
from jtrain.storage.outputs import OutputFolder

logger = logging.getLogger(__name__)

_MAX_PICTURES, _PICTURE_SIZE = 20, (176, 220)
_MAX_R_HAT = 1.1
_ON_TARGET = -2.0
"""The log-likelihood of a miss by two standard deviations."""


def report(search: Search, samples: samplers.Sample, folder: OutputFolder) -> Row:
    """Write samples.csv and sheet.png into `folder`, and return the summary."""
    method = search.options.method
    is_kept = samplers.kept(method, np.asarray(samples.accepted))
    kept = jax.tree.map(lambda x: x[is_kept], samples)
    rows = [
        {"chain": chain, "step": step} | _describe(search, jax.tree.map(lambda x, at=index: x[at], kept))
        for index, (step, chain) in enumerate(np.argwhere(is_kept).tolist())
    ]
    hits = [row for row in rows if row["log_likelihood"] > _ON_TARGET]
    is_wrong = [row["answer"] != row["true_answer"] for row in rows if row["true_answer"]]
    summary: Row = {
        "program": search.program and " ".join(search.program),
        "samples": len(rows),
        "acceptance_rate": float(samples.accepted.mean()),
        "r_hat": _largest_r_hat(search, samples) if method in samplers.MARKOV_CHAINS else None,
        "on_target": len(hits) / max(len(rows), 1),
        "wrong": float(np.mean(is_wrong)) if is_wrong else None,
        "csv": folder.write("samples.csv", _table(rows)),
        "sheet": folder.write("sheet.png", encode_png(_sheet(search, kept, rows))),
    }
    if not hits:
        probabilities = np.reshape(samples.extras, (-1, len(search.answers)))[np.argmax(samples.log_likelihood)]
        logger.warning(
            "No sample came near the goal. The nearest scene has %s. Try more --steps or a larger --sigma%s.",
            " and ".join(f"p({search.answers[index]}) = {probabilities[index]:.2f}" for index in search.goal.answers),
            ", or another --confidence" if len(search.goal.answers) == 1 else "",
        )
    elif method in samplers.MARKOV_CHAINS and summary["r_hat"] > _MAX_R_HAT:
        logger.warning("The chains have not mixed. Their scenes are real, but their shares are not the posterior's.")
    return summary


def _describe(search: Search, sample: samplers.Sample) -> Row:
    scene, probabilities = scenes.scene_graph(sample.state, search.properties), sample.extras
    truth = ""
    # The question may have no answer in this scene, and a generator's program for it may make no sense.
    with contextlib.suppress(symbolic.IllPosedError, LookupError, TypeError):
        if search.program:
            truth = symbolic.format_answer(symbolic.execute(programs.parse(search.program), scene))
    return {
        "answer": search.answers[probabilities.argmax()],
        "confidence": float(probabilities.max()),
        "true_answer": truth,
        **{f"p({search.answers[index]})": float(probabilities[index]) for index in search.goal.answers},
        "log_likelihood": float(sample.log_likelihood),
        "objects": json.dumps(scene["objects"]),
    }


def _largest_r_hat(search: Search, samples: samplers.Sample) -> float:
    """Return the largest R-hat among the goal's probabilities and the counts of objects with each attribute."""
    counts = [
        (getattr(samples.state, name) == index).sum(-1)
        for name, values in search.properties.attributes.items()
        for index in range(len(values))
    ]
    probabilities = [samples.extras[..., index] for index in search.goal.answers]
    return max(samplers.r_hat(values[len(values) // 2 :]) for values in probabilities + counts)


def _table(rows: list[Row]) -> bytes:
    writer = csv.writer(content := io.StringIO(), lineterminator="\n")
    writer.writerow(rows[0] if rows else ("chain", "step"))
    # A spreadsheet would take an answer that starts with one of these characters for a formula.
    for row in rows:
        writer.writerow(f"'{x}" if isinstance(x, str) and x.startswith((*"=+-@\t\r",)) else x for x in row.values())
    return content.getvalue().encode()


def _sheet(search: Search, kept: samplers.Sample, rows: list[Row]) -> Image.Image:
    """Draw each chain's likeliest scene, because its other scenes look much alike."""
    best = {rows[index]["chain"]: index for index in np.argsort(kept.log_likelihood)}
    shown = sorted(best.values(), key=lambda index: -kept.log_likelihood[index])[:_MAX_PICTURES]
    render = jax.jit(lambda batch: search.renderer.render(batch, batch.present[:, 0], _PICTURE_SIZE))
    images, pictures = np.asarray(render(kept.state.select(np.array(shown)))) if shown else (), []
    for index, pixels in zip(shown, images, strict=True):
        ids = dict.fromkeys((*search.goal.answers, int(kept.extras[index].argmax())))
        answers = ", ".join(f"{search.answers[own]} ({kept.extras[index, own]:.0%})" for own in ids)
        captions = {"Model": f"Model: {answers}", "Truth": f"Truth: {rows[index]['true_answer'] or 'not known'}"}
        pictures.append(Picture(Image.fromarray(pixels), captions))
    return draw_contact_sheet(
        [Gallery(" ".join((search.options.question or search.options.program).split()), pictures)]
    )
