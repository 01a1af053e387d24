"""Compares decoded layouts with the true ones, for the scores, the report's galleries and the files of `eval`."""

import io
import json
import logging

import numpy as np

from jtrain.contract.recipe import Outputs, Row
from jtrain.data.formats.images import encode_png
from jtrain.data.source import Example
from jtrain.recipes.layout import figures, metrics, predict
from jtrain.recipes.layout.data.dataset import Layout, Scene
from jtrain.recipes.layout.data.source import SceneSource
from jtrain.recipes.layout.data.tokenization import Tokenizer
from jtrain.reporting.pictures import Gallery, Picture, draw_contact_sheet, sample_and_worst
from jtrain.storage.output_file import OutputFile, SparingFile
from jtrain.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_GALLERY_SIZE = 6
_SCENE_IMAGE_SIDE = 1000
_TEXT2SCENE_NAMES = {"unigram_precision": "unigram_P", "unigram_recall": "unigram_R"}


class Result(metrics.Comparison):
    """The layout that was decoded from one caption, compared with its scene's true layout."""

    def __init__(self, scene: Scene, caption_index: int, output: Example) -> None:
        self.scene, self.caption_index, self.output = scene, caption_index, output
        self.caption, self.layout = scene.captions[caption_index], Layout.from_steps(output)
        self.file_stem = f"{caption_index:02d}_{scene.image_id:012d}"
        super().__init__(self.layout, scene.layout)


def compare(source: SceneSource, outputs: Outputs) -> list[Result]:
    """Return a result for each example that has an output."""
    return [Result(*source.items[index], output) for index, output in outputs.items()]


def score(results: list[Result]) -> dict[str, float]:
    """Return the mean scene-graph scores and, on the demo data, how often the stated relation holds."""
    holds = [result.scene.relation.holds(result.layout) for result in results if result.scene.relation]
    return metrics.mean_scores(results) | ({"relation_accuracy": sum(holds) / len(holds)} if holds else {})


def describe(result: Result, tokenizer: Tokenizer, categories: list[str]) -> Row:
    """Return the row that `eval` writes for one caption."""
    labels = predict.list_objects(result.scene.layout, categories)
    row = {"input": result.caption, "image_id": result.scene.image_id, "labels": labels}
    return row | predict.describe_layout(result.output, tokenizer(result.caption).tokens, categories) | result.scores


def draw_galleries(results: list[Result], categories: list[str]) -> list[Gallery]:
    """Draw a sample of the scenes and the worst ones, each for one caption, beside their true layouts."""

    def draw(result: Result) -> Picture:
        scores = {name: f"{result.scores[name]:.2f}" for name in ("unigram_f3", "unigram_coord")}
        layouts = {"Predicted": result.layout, "True": result.scene.layout}
        pair = [Picture(figures.draw_layout(x, categories), {"Layout": name}) for name, x in layouts.items()]
        image = draw_contact_sheet([Gallery("", pair)], min_width=516)  # Just wide enough for the two.
        return Picture(image, scores | {"Image": str(result.scene.image_id)}, {"Caption": result.caption})

    one_per_image = list({result.scene.image_id: result for result in results}.values())
    return sample_and_worst("scenes", one_per_image, lambda result: result.scores["unigram_f3"], draw, _GALLERY_SIZE)


def write_scenes(results: list[Result], categories: list[str], folder: RunFolder) -> None:
    """Write Text2Scene's top-1 scenes and its summary of the scores, with its file names and field names."""

    def write(name: str, content: bytes) -> None:
        # Text2Scene's tools would score a file with a number in its name as one more scene, so a taken name is refused.
        OutputFile(folder, name, "metrics.scenes").write(content)

    def write_json(name: str, content: Row) -> None:
        write(name, json.dumps(content, indent=4, sort_keys=True).encode())

    for result in results:
        scene, group = result.scene, f"{result.caption_index:02d}"
        content = {"boxes": result.layout.boxes.tolist(), "clses": result.layout.classes.tolist()}
        content |= {"caption": result.caption.lower(), "cap_idx": result.caption_index, "img_idx": scene.image_id}
        content["width"], content["height"] = map(round, scene.size)
        write_json(f"{group}/scenes/{result.file_stem}.json", content)
        figures.draw_layout(result.layout, categories, _SCENE_IMAGE_SIDE).save(jpeg := io.BytesIO(), "JPEG")
        write(f"{group}/images/{result.file_stem}.jpg", jpeg.getvalue())
    means = metrics.mean_scores(results)
    summary: Row = {"bigram_P": means["bigram_precision"], "bigram_R": means["bigram_recall"]}
    for name in (*_TEXT2SCENE_NAMES, "scale", "ratio", "unigram_coord", "bigram_coord"):
        scores = np.nan_to_num([result.scores[name] for result in results])
        summary[_TEXT2SCENE_NAMES.get(name, name)] = [scores.mean(), scores.std(), scores.min(), scores.max()]
    write_json("eval_info_top1.json", {name: np.nan_to_num(x).tolist() for name, x in summary.items()})
    logger.info("Wrote %d scenes to %s.", len(results), folder)


def write_matches(results: list[Result], categories: list[str], folder: RunFolder) -> None:
    """Draw each prediction beside its true layout, coloured by what was matched."""
    for result in results:
        file = SparingFile(folder, f"{result.file_stem}.png", "metrics.matches")
        file.write(encode_png(figures.draw_matches(result.caption, result, categories)))
    logger.info("Wrote %d figures to %s.", len(results), folder)
