"""Scenes, their pictures, the questions about them and the symbolic executor."""

import collections
import gzip
import json
import math
import random

import jax
import numpy as np
import pytest

from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.data import symbolic
from jtrain.recipes.clevr.data.synthetic import renderer, scenes, templates


@pytest.mark.parametrize(("split", "count"), [("train", 1000), ("val", 500)])
def test_the_executor_gives_every_output_on_real_scenes(real_data, split, count):
    def read(name):
        return json.loads(gzip.decompress((real_data / "clevr" / name).read_bytes()))

    described = {
        scene["image_index"]: scene for scene in read(f"scenes/CLEVR_{split}_scenes_{count}.json.gz")["scenes"]
    }
    for question in read(f"questions/extended_{split}_questions.json.gz")["questions"]:
        nodes, scene = question["program"], described[question["image_index"]]
        outputs = [
            symbolic.execute(programs.parse(programs.from_nodes(nodes[: i + 1])), scene) for i in range(len(nodes))
        ]
        assert outputs == [node["_output"] for node in nodes] and outputs[-1] == question["answer"]


@pytest.mark.parametrize(
    ("program", "answer"),
    [
        ("count(intersect(filter_color[red](scene), filter_size[small](scene)))", 1),
        ("equal_color query_color unique filter_size[large] scene query_color unique filter_shape[cube] scene", True),
        ("equal_integer count scene count filter_color[red] scene", False),
        ("less_than count filter_color[red] scene count", True),
    ],
)
def test_functions_that_the_real_questions_lack(program, answer):
    rows = ("red", "large", "sphere"), ("red", "small", "cube"), ("blue", "small", "sphere")
    scene = {"objects": [dict(zip(("color", "size", "shape"), row, strict=True)) for row in rows]}
    assert symbolic.execute(programs.parse(programs.split_program(program)), scene) == answer


@pytest.fixture(scope="module")
def sampled():
    return scenes.sample_scenes(300, np.random.default_rng(0))


trace = jax.jit(jax.vmap(lambda scene: renderer.trace(scene, 64, 80).objects))


def test_objects_overlap_in_the_picture_but_none_is_lost(sampled):
    seen, shares = np.asarray(trace(sampled)), []
    for index in range(6):
        alone = np.asarray(trace(sampled._replace(present=sampled.present & (np.arange(6) == index))))
        visible, whole = ((x == index).sum((1, 2))[sampled.present[:, index]] for x in (seen, alone))
        shares += list(visible / whole)
    assert set(sampled.present.sum(1)) == {3, 4, 5, 6}
    assert min(shares) > 0.15 and np.mean(np.array(shares) < 0.95) > 0.03


def test_relations_agree_with_the_picture(sampled):
    seen = np.asarray(trace(sampled))
    for row in range(30):
        description = scenes.scene_graph(sampled.select(row))
        columns = [np.nonzero(seen[row] == index)[1].mean() for index in range(len(description["objects"]))]
        for own, others in enumerate(description["relationships"]["left"]):
            assert others == [other for other, column in enumerate(columns) if column < columns[own]]


def test_outlines_have_their_solids_areas():
    ones, sine, cosine = np.ones((3, 1), int), math.sin(scenes.ELEVATION), math.cos(scenes.ELEVATION)
    solids = scenes.Scenes(ones > 0, ones, ones, ones, np.arange(3)[:, None], np.zeros((3, 1, 2)), ones * 0.0)
    pixels = jax.vmap(lambda scene: renderer.trace(scene, 400, 500).objects == 0)(solids).sum((1, 2))
    areas = 2 * (sine + cosine), math.pi, math.pi * sine + 4 * cosine
    np.testing.assert_allclose(pixels * (7.4 / 500 / 0.7) ** 2, areas, rtol=0.02)


@pytest.mark.parametrize("attribute", scenes.ATTRIBUTES)
def test_every_attribute_shows(sampled, attribute):
    render = jax.jit(jax.vmap(lambda scene: renderer.render(scene, 64, 80)))
    few = sampled.select(slice(50))._replace(present=np.tile(np.arange(6) == 0, (50, 1)))
    changed = few._replace(**{attribute: (getattr(few, attribute) + 1) % len(scenes.ATTRIBUTES[attribute])})
    assert (abs(np.int32(render(few)) - np.int32(render(changed))).max(-1) > 20).sum((1, 2)).min() >= 4


def test_questions_cover_clevrs_functions_and_cannot_be_guessed(sampled):
    described = [scenes.scene_graph(sampled.select(row)) for row in range(300)]
    asked = [question for about in templates.generate_questions(described, 16, random.Random(0)) for question in about]
    assert len({token for question in asked for token in question.tree.prefix()}) == 40
    assert len({(question.text, question.tree) for question in asked}) == len({question.text for question in asked})
    answers = collections.defaultdict(collections.Counter)
    for question in asked:
        answers[question.family, question.tree.token][question.answer] += 1
    assert sum(max(counts.values()) for counts in answers.values()) < 0.5 * len(asked)
