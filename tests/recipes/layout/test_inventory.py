"""Choosing objects by an inventory, and ending a layout at a threshold."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special

import jtrain
from jtrain.recipes.layout.data.grid import FIRST_CLASS
from tests.recipes.layout.support import CATEGORIES, SCENES, TINY, write_coco


def train(folder, **keys):
    own = {"data.train": write_coco(folder), "predict.write": False, "optimizer.learning_rate": 2e-2}
    return jtrain.train(jtrain.get_config("layout", TINY | own | keys), folder / "run")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("inventory"), **{"model.inventory": 2, "model.head": "box", "steps": 120})


def test_an_inventory_learns_how_many_of_each_class_a_sentence_brings(run):
    rows = run.predict([caption for caption, _ in SCENES.values()])
    expected = [sorted(CATEGORIES[category] for category, _ in objects) for _, objects in SCENES.values()]
    assert [sorted(x["class"] for x in row["objects"]) for row in rows] == expected


def test_objects_come_in_order_of_their_chances_and_never_past_the_inventorys_count(run):
    run = jtrain.load(run.recipe.folder.name, overrides={"decode.threshold": 0.0, "decode.max_length": 8})
    (batch,) = run.examples("two sum dog")
    model = run.model.bind(run.variables)
    logits = jax.jit(lambda: model.predict_inventory(model.encode(batch["tokens"], batch["length"])))()
    left = dict(zip(run.assets["categories"], special.expit(logits[0, FIRST_CLASS:]).tolist(), strict=True))
    objects = run.predict("two sum dog")[0]["objects"]
    assert len(objects) == 6
    for entry in objects:
        likeliest = max(left, key=lambda name: left[name][:1])
        assert (entry["class"], entry["confidence"]) == (likeliest, pytest.approx(left[likeliest].pop(0), abs=1e-4))


def test_a_threshold_cuts_the_endless_layout_at_its_first_unlikely_object(tmp_path):
    run = train(tmp_path, **{"steps": 10, "decode.threshold": 0.0})
    (whole,) = run.predict("a dog")
    confidences = [x["confidence"] for x in whole["objects"]]
    assert whole["truncated"] and np.ptp(confidences) > 0.01
    run.config.decode.threshold = threshold = min(confidences) + 0.005
    expected = itertools.takewhile(lambda x: x["confidence"] > threshold, whole["objects"])
    assert run.predict("a dog")[0]["objects"] == list(expected)
