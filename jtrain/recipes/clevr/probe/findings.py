"""What a probe found: a table of samples, a sheet of pictures and a summary."""

import csv
import io
import json
import logging
import os

import jax
import numpy as np
from etils import epath
from PIL import Image

from jtrain.data.images import encode_png
from jtrain.recipes.clevr import programs, scenes, symbolic
from jtrain.recipes.clevr.metrics import Row
from jtrain.recipes.clevr.probe import samplers
from jtrain.recipes.clevr.probe.search import Search
from jtrain.runs.folder import write_whole
from jtrain.runs.pictures import Gallery, Picture, draw_sheet

logger = logging.getLogger(__name__)

_SHOWN, _PICTURE_SIZE = 20, (176, 220)
_MIXED = 1.1
_ON_TARGET = -2.0
"""The log-likelihood of a miss by two standard deviations."""


def report(search: Search, samples: samplers.Sample, folder: str) -> Row:
    """Write the files, and return the summary."""
    method = search.options.method
    is_kept = samplers.kept(method, np.asarray(samples.accepted))
    kept = jax.tree.map(lambda x: x[is_kept], samples)
    rows = [
        {"chain": chain, "step": step} | _describe(search, jax.tree.map(lambda x, at=index: x[at], kept))
        for index, (step, chain) in enumerate(np.argwhere(is_kept).tolist())
    ]
    files = {"csv": os.path.join(folder, "samples.csv"), "sheet": os.path.join(folder, "sheet.png")}
    for file, content in zip(files.values(), (_table(rows), encode_png(_sheet(search, kept, rows))), strict=True):
        write_whole(epath.Path(os.path.expanduser(file)), content)
    hits = [row for row in rows if row["log_likelihood"] > _ON_TARGET]
    judged = [row["answer"] != row["true_answer"] for row in rows if row["true_answer"]]
    summary: Row = {
        "program": search.program and " ".join(search.program),
        "samples": len(rows),
        "acceptance_rate": float(samples.accepted.mean()),
        "r_hat": _largest_r_hat(search, samples) if method == "metropolis" else None,
        "on_target": len(hits) / max(len(rows), 1),
        "wrong": float(np.mean(judged)) if judged else None,
    }
    if not hits:
        chances = np.reshape(samples.notes, (-1, len(search.answers)))[np.argmax(samples.log_likelihood)]
        logger.warning(
            "No sample came near the goal. The nearest scene has %s. Try more --steps or a larger --sigma%s.",
            " and ".join(f"p({search.answers[index]}) = {chances[index]:.2f}" for index in search.goal.answers),
            ", or another --confidence" * (len(search.goal.answers) == 1),
        )
    elif method == "metropolis" and summary["r_hat"] > _MIXED:
        logger.warning(
            "The chains have not mixed. Their scenes are real finds, but their shares are not the posterior's."
        )
    return summary | files


def _describe(search: Search, sample: samplers.Sample) -> Row:
    scene, chances = scenes.describe(sample.state, search.properties), sample.notes
    try:
        truth = symbolic.spell_answer(symbolic.execute(programs.parse(search.program), scene)) if search.program else ""
    except (symbolic.IllPosedError, LookupError, TypeError):
        # The question has no answer in this scene, or a generator's program for it makes no sense.
        truth = ""
    return {
        "answer": search.answers[chances.argmax()],
        "confidence": float(chances.max()),
        "true_answer": truth,
        **{f"p({search.answers[index]})": float(chances[index]) for index in search.goal.answers},
        "log_likelihood": float(sample.log_likelihood),
        "objects": json.dumps(scene["objects"]),
    }


def _largest_r_hat(search: Search, samples: samplers.Sample) -> float:
    """Of the goal's answers' probabilities, and of how many objects have each attribute."""
    counts = [
        (getattr(samples.state, name) == index).sum(-1)
        for name, values in search.properties.attributes.items()
        for index in range(len(values))
    ]
    chances = [samples.notes[..., index] for index in search.goal.answers]
    return max(samplers.r_hat(values[len(values) // 2 :]) for values in (*chances, *counts))


def _table(rows: list[Row]) -> bytes:
    writer = csv.writer(content := io.StringIO(), lineterminator="\n")
    writer.writerow(rows[0] if rows else ("chain", "step"))
    # A spreadsheet would take such an answer for a formula.
    writer.writerows(
        [f"'{x}" if isinstance(x, str) and x.startswith((*"=+-@\t\r",)) else x for x in row.values()] for row in rows
    )
    return content.getvalue().encode()


def _sheet(search: Search, kept: samplers.Sample, rows: list[Row]) -> Image.Image:
    """Show each chain's likeliest scene, since its others look much alike."""
    best = {rows[index]["chain"]: index for index in np.argsort(kept.log_likelihood)}
    shown = sorted(best.values(), key=lambda index: -kept.log_likelihood[index])[:_SHOWN]
    shoot = jax.jit(lambda several: search.camera.shoot(several, several.present[:, 0], _PICTURE_SIZE))
    pictures = []
    for index, pixels in zip(
        shown, np.asarray(shoot(kept.state.select(np.array(shown)))) if shown else (), strict=True
    ):
        ids = dict.fromkeys((*search.goal.answers, int(kept.notes[index].argmax())))
        said = ", ".join(f"{search.answers[own]} ({kept.notes[index, own]:.0%})" for own in ids)
        captions = {"Model": f"Model: {said}", "Truth": f"Truth: {rows[index]['true_answer'] or 'not known'}"}
        pictures.append(Picture(Image.fromarray(pixels), captions))
    return draw_sheet([Gallery(" ".join((search.options.question or search.options.program).split()), pictures)])
