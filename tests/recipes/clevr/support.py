"""Small networks, and built-in data saved in CLEVR's own files."""

import json
import random

import numpy as np
from PIL import Image

import jtrain
from jtrain.recipes.clevr.data import demo
from jtrain.recipes.clevr.data.synthetic import scenes, templates
from jtrain.recipes.clevr.programs import split_token
from jtrain.recipes.clevr.recipe import ClevrRecipe

TINY = {
    "batch_size": 8,
    "data.buckets": 1,
    "data.valid_share": 0,
    "decode.max_length": 10,
    "metrics.training_examples": 0,
    "model.text.embedding": 8,
    "model.text.hidden": 32,
    "model.pixels.size": [16, 24],
    "model.pixels.channels": [8],
    "model.engine.width": 16,
    "model.classifier.projection": 16,
    "model.classifier.hidden": [16],
    "optimizer.warmup_steps": 5,
    "optimizer.learning_rate": 2e-2,
}


def tiny(name, **keys):
    return jtrain.get_config(f"clevr_{name}", TINY | {key.replace("__", "."): value for key, value in keys.items()})


def recipe_for(name, train, **keys):
    return ClevrRecipe(tiny(name, data__train=train, **keys))


def as_nodes(tree, nodes):
    inputs = [len(as_nodes(branch, nodes)) - 1 for branch in tree.inputs]
    function, value = split_token(tree.token)
    nodes.append({"function": function, "inputs": inputs, "value_inputs": [value] if value else []})
    return nodes


def write_release(folder):
    """Write four scenes, with two short questions about each, as CLEVR's archive lays them out."""
    (folder / "images/train").mkdir(parents=True)
    (folder / "questions").mkdir()
    described = [scenes.scene_graph(demo.DemoData("valid", 4).scenes.select(row)) for row in range(4)]
    records = []
    for index, about in enumerate(templates.generate_questions(described, 20, random.Random(0))):
        name = f"CLEVR_train_{index:06}.png"
        Image.fromarray(demo.DemoData("valid", 4).images((32, 40))[index]).save(folder / "images/train" / name)
        records += [
            {"question": x.text, "program": as_nodes(x.tree, []), "answer": x.answer, "question_family_index": x.family}
            | {"image_index": index, "image_filename": name}
            for x in [x for x in about if len(x.tree.prefix()) < 9][:2]
        ]
    return save(folder / "questions/CLEVR_train_questions.json", records), records


def save(file, records):
    file.write_text(json.dumps({"info": {}, "questions": records}))
    return file


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
