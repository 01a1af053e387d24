"""Validation results, as the report and `eval` show them."""

import io
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jtrain.data.images import encode_png
from jtrain.data.source import Example
from jtrain.recipes.layout import figures, metrics
from jtrain.recipes.layout.data import SceneSource
from jtrain.recipes.layout.prediction import read_layout
from jtrain.recipes.layout.scenes import Layout, Scene
from jtrain.runs.folder import RunFolder, write_whole
from jtrain.runs.pictures import Gallery, Picture, sample_and_worst

logger = logging.getLogger(__name__)

_SCENES_IN_A_GALLERY = 6
_FRAME_SIDE = 1000
_ORIGINAL_NAMES = {
    "unigram_P": "unigram_precision",
    "unigram_R": "unigram_recall",
    **{name: name for name in ("scale", "ratio", "unigram_coord", "bigram_coord")},
}


class Result(NamedTuple):
    scene: Scene
    caption_number: int
    layout: Layout
    comparison: metrics.Comparison

    @property
    def caption(self) -> str:
        return self.scene.captions[self.caption_number]

    @property
    def name(self) -> str:
        return f"{self.caption_number:02d}_{self.scene.image_id:012d}"


def gather(source: SceneSource, outputs: Mapping[int, Example]) -> list[Result]:
    pairs = [(source[index], read_layout(output)) for index, output in outputs.items()]
    return [Result(scene, number, layout, metrics.compare(layout, scene.layout)) for (scene, number), layout in pairs]


def score(results: Sequence[Result]) -> dict[str, float]:
    stated = [result.scene.relation.holds(result.layout) for result in results if result.scene.relation]
    relations = {"relation_accuracy": float(np.mean(stated))} if stated else {}
    return metrics.mean_scores([result.comparison for result in results]) | relations


def draw_galleries(results: Sequence[Result], categories: Sequence[str]) -> list[Gallery]:
    def draw(result: Result) -> Picture:
        scores = {name: f"{result.comparison.scores[name]:.2f}" for name in ("unigram_f3", "unigram_coord")}
        image = figures.draw_beside(result.layout, result.scene.layout, categories)
        return Picture(image, scores | {"Image": str(result.scene.image_id)}, {"Caption": result.caption})

    distinct = list({result.scene.image_id: result for result in results}.values())
    return sample_and_worst("scenes", distinct, lambda x: x.comparison.scores["unigram_f3"], draw, _SCENES_IN_A_GALLERY)


def write_scenes(results: Sequence[Result], categories: Sequence[str], folder: str) -> None:
    """Write what Text2Scene calls its top-1 scenes, under its names."""
    root = RunFolder(folder).path
    for result in results:
        scene, group = result.scene, root / f"{result.caption_number:02d}"
        content = {"boxes": result.layout.boxes.tolist(), "clses": result.layout.classes.tolist()}
        content |= {"caption": result.caption.lower(), "cap_idx": result.caption_number, "img_idx": scene.image_id}
        size = {"width": round(scene.width), "height": round(scene.height)}
        write_whole(group / "scenes" / f"{result.name}.json", _as_json(content | size))
        figures.draw_layout(result.layout, categories, _FRAME_SIDE).save(picture := io.BytesIO(), "JPEG")
        write_whole(group / "images" / f"{result.name}.jpg", picture.getvalue())
    means = metrics.mean_scores([result.comparison for result in results])
    summary: dict[str, Any] = {"bigram_P": means["bigram_precision"], "bigram_R": means["bigram_recall"]}
    summary = {name: np.nan_to_num(mean) for name, mean in summary.items()}
    for theirs, ours in _ORIGINAL_NAMES.items():
        scores = np.nan_to_num([result.comparison.scores[ours] for result in results])
        summary[theirs] = [scores.mean(), scores.std(), scores.min(), scores.max()]
    write_whole(root / "eval_info_top1.json", _as_json(summary))
    logger.info("Wrote %d scenes to %s.", len(results), folder)


def write_matches(results: Sequence[Result], categories: Sequence[str], folder: str) -> None:
    for result in results:
        figure = figures.draw_matches(result.caption, result.comparison, categories)
        write_whole(RunFolder(folder).path / f"{result.name}.png", encode_png(figure))
    logger.info("Wrote %d figures to %s.", len(results), folder)


def _as_json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=4, sort_keys=True).encode()
