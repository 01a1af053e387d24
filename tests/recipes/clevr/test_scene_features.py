"""The fixed features that `data.demo_grid` puts in place of the demo's images."""

import numpy as np
import pytest
from PIL import Image

import jtrain
from jtrain.recipes.clevr.data.synthetic import scenes
from jtrain.recipes.clevr.data.synthetic.scene_features import scene_features
from tests.recipes.clevr.support import tiny


@pytest.mark.parametrize("side", [3, 4, 16])
def test_every_object_is_in_one_cell_and_nothing_else_is(side):
    sampled = scenes.sample_scenes(50, np.random.default_rng(0))
    names = np.array([value for values in scenes.ATTRIBUTES.values() for value in values])
    for row, grid in enumerate(scene_features(sampled, side)):
        objects = scenes.scene_graph(sampled.select(row))["objects"]
        cells = sorted(grid[grid.any(-1)].tolist(), key=lambda cell: cell[-2])
        objects.sort(key=lambda thing: thing["3d_coords"][0])
        for cell, thing in zip(cells, objects, strict=True):
            assert names[np.equal(cell[:-2], 1)].tolist() == [thing[name] for name in scenes.ATTRIBUTES]
            assert np.multiply(cell[-2:], scenes.EXTENT) == pytest.approx(thing["3d_coords"][:2], abs=1e-2)


def test_a_fine_grid_is_the_floor_seen_from_above():
    grid = scene_features(scenes.sample_scenes(50, np.random.default_rng(0)), 16)
    _, rows, columns = np.nonzero(grid.any(-1))
    x, y = grid[grid.any(-1)][:, -2:].T
    assert columns.tolist() == np.floor(8 + 8 * x).tolist() and rows.tolist() == np.floor(8 - 8 * y).tolist()


def test_a_model_on_these_features_is_scored_and_refuses_images(tmp_path):
    config = tiny("engine_small", steps=0, data__demo_examples=2, model__engine__width=4)
    run = jtrain.train(config, tmp_path)
    assert run.evaluate(split="test")["count"] == 10
    assert "Predict:" not in (tmp_path / "train.log").read_text("utf-8")
    with pytest.raises(jtrain.InputError, match=r"data\.demo_grid"):
        run.predict({"image": Image.new("RGB", (8, 8)), "program": "count scene"})
