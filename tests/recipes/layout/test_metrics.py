"""Scores and targets against Text2Scene's. Its cases quote COCO, so they are kept with the real data."""

import json
import math
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jtrain
from benchmarks import layout_baseline
from jtrain.recipes.layout import metrics
from jtrain.recipes.layout.data.dataset import Layout
from jtrain.recipes.layout.data.grid import Grid
from jtrain.recipes.layout.recipe import LayoutRecipe
from tests.recipes.layout.support import write_coco


@pytest.fixture(scope="module")
def original():
    folders = [
        os.environ.get("JTRAIN_PARITY"),
        (data := os.environ.get("JTRAIN_DATA")) and Path(data).parent / "parity",
    ]
    for folder in filter(None, folders):
        if (file := Path(folder) / "layout_metrics.json").exists():
            return json.loads(file.read_text())
    pytest.skip("layout_metrics.json is neither in JTRAIN_PARITY nor in a folder named parity beside JTRAIN_DATA")


def layout(classes, boxes):
    return Layout(np.array(classes, int), np.array(boxes, np.float32).reshape(-1, 4))


def our_name(name):
    return name.replace("_P", "_precision").replace("_R", "_recall").lower()


@pytest.mark.parity
def test_scene_graph_scores(original):
    comparisons = []
    for case in original["cases"]:
        comparison = metrics.Comparison(
            *(layout(case[side]["clses"], case[side]["boxes"]) for side in ("pred", "true"))
        )
        comparisons.append(comparison)
        for name, expected in case["scores"].items():
            if case["scores"]["bigram_R"] < 0 and name in ("bigram_P", "bigram_R", "bigram_coord"):
                expected = math.nan
            np.testing.assert_allclose(comparison.scores[our_name(name)], expected, atol=1e-5, err_msg=case["name"])
        assert comparison.scores["scale_corrected"] == pytest.approx(case["per_match_mean"]["scale"], abs=1e-5)
        boxes = layout([], case["true"]["boxes"]).boxes
        assert Grid(28, 64).quantise(boxes).tolist() == case["true"]["indices"]
        decoded = Grid(28, 64).boxes(np.array(case["true"]["indices"]))
        np.testing.assert_allclose(decoded, case["true"]["decoded_boxes"], atol=1e-5)
    means = metrics.mean_scores(comparisons)
    for name, expected in original["summary"].items():
        assert means[our_name(name)] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parity
def test_annotations_become_the_originals_targets(original, tmp_path):
    examples = original["examples"]
    images = [{"id": x["image_id"], "width": x["width"], "height": x["height"]} for x in examples]
    captions = {"images": images, "annotations": [{"image_id": x["image_id"], "caption": "a"} for x in examples]}
    instances = {
        "annotations": [entry | {"image_id": x["image_id"]} for x in examples for entry in x["annotations"]],
        "categories": [{"id": index, "name": str(index)} for index in original["category_ids"]],
    }
    keys = {"data.train": write_coco(tmp_path, captions, instances), "data.valid_share": 0, "data.buckets": 1}
    recipe = LayoutRecipe(jtrain.get_config("layout_text2scene", keys))
    source = recipe.training_data()
    for index, expected in enumerate(x for x in examples if x["clses"]):
        assert source.items[index][0].layout.classes.tolist() == expected["clses"]
        np.testing.assert_allclose(source.items[index][0].layout.boxes, expected["boxes"], atol=1e-6)
        rows = source.example(index, None)["rows"]
        assert rows.tolist() == expected["out_inds"][: len(rows)]
        covered = [np.argwhere(mask)[:, ::-1] for mask in np.array(recipe.model.grid.masks(jnp.asarray(rows)))]
        assert [[*x.min(0), *x.max(0)] for x in covered if len(x)] == expected["canvas_rects"]


def test_corrected_scores_do_not_punish_more_matches_wide_boxes_or_scenes_without_pairs():
    def scores(count, true_size, size):
        true, predicted = ([[0.1 + 0.3 * n, 0.5, *x] for n in range(count)] for x in (true_size, size))
        return metrics.Comparison(layout([3] * count, predicted), layout([3] * count, true)).scores

    one, three = (scores(count, (0.1, 0.1), (0.2, 0.2)) for count in (1, 3))
    assert one["scale"] == pytest.approx(math.exp(-1 / 8)) and three["scale"] == pytest.approx(math.exp(-3 / 8))
    assert three["scale_corrected"] == pytest.approx(one["scale"])
    wide, tall = scores(1, (0.4, 0.1), (0.5, 0.1)), scores(1, (0.1, 0.4), (0.1, 0.5))
    assert wide["ratio"] < 0.01 < 0.9 < tall["ratio"]
    assert wide["ratio_corrected"] == pytest.approx(tall["ratio_corrected"])

    pair, alone = layout([3, 4], [[0.5, 0.5, 0.3, 0.3], [0.6, 0.5, 0.3, 0.3]]), layout([3], [0.5] * 4)
    means = metrics.mean_scores(
        [metrics.Comparison(*x) for x in ((pair, pair), (alone, alone), (layout([], []), alone))]
    )
    assert [means[f"bigram_{name}"] for name in ("f3", "recall")] == pytest.approx([1 / 3, 1 / 2])
    assert [means[f"bigram_{name}_corrected"] for name in ("f3", "recall")] == pytest.approx([1, 1])


def test_coco_gives_the_originals_scenes_and_baseline(real_data):
    def read(name):
        keys = {"data.train": real_data / "layout" / f"captions_{name}.json.gz", "data.valid_share": 0}
        dataset = LayoutRecipe(jtrain.get_config("layout", keys)).splits.train.dataset
        return dataset.scenes, dataset.categories

    assert len(read("train2017_mini")[0]) == 79
    scenes, categories = read("val2017")
    assert (len(scenes), sum(len(scene.layout.classes) for scene in scenes)) == (4736, 17254)
    means = layout_baseline.score(scenes, categories, slice(1))
    expected = {"unigram_f3": 0.348, "unigram_coord": 0.413, "scale": 0.417, "ratio": 0.181, "bigram_f3": 0.045}
    assert {name: means[name] for name in expected} == pytest.approx(expected, abs=0.003)
