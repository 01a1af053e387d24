"""Given a stem that states each object's attributes, attention modules can be set to what the functions mean."""

import random

import jax
import numpy as np

from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.data import symbolic
from jtrain.recipes.clevr.data.synthetic import scenes, templates
from jtrain.recipes.clevr.models.attention import AttentionModules

VALUES = [(name, value) for name, values in scenes.ATTRIBUTES.items() for value in values]
SIDE = 41


def sets_in(tree):
    if tree.token.startswith(("filter", "relate", "same", "union", "intersect")):
        yield tree
    for branch in tree.inputs:
        yield from sets_in(branch)


def meaning(token):
    """Return a module's `seek` and `threshold`."""
    function, value = programs.split_token(token)
    if function == "relate":
        axis, sign = scenes.RELATIONS[value]
        return 30.0 * sign * np.eye(len(VALUES))[1 - axis], 0
    kind, _, name = function.partition("_")
    gain = {"filter": 4.0, "same": 0.4}.get(kind, 0)
    return [gain * (own[0] == name and value in ("", own[1])) for own in VALUES], -5


def test_they_select_and_count_what_the_symbolic_executor_does():
    sampled = scenes.sample_scenes(12, np.random.default_rng(0))
    described = [scenes.scene_graph(sampled.select(row)) for row in range(12)]
    cells = np.round((sampled.position / scenes.EXTENT + 1) * (SIDE - 1) / 2).astype(int)
    stems = np.zeros((12, SIDE, SIDE, len(VALUES)), np.float32)
    for row, scene in enumerate(described):
        for (x, y), thing in zip(cells[row], scene["objects"], strict=False):
            stems[row, y, x] = [10 * (thing[name] == value) for name, value in VALUES]
    asked = templates.generate_questions(described, 8, random.Random(0))
    cases = [(row, tree) for row, about in enumerate(asked) for x in about for tree in sets_in(x.tree)]
    tokens = (*programs.RESERVED_TOKENS, "count", *sorted({token for _, tree in cases for token in tree.prefix()}))
    assert {"union", "intersect", "same", "relate[left]"} <= {token.split("_")[0] for token in tokens}

    ids = np.zeros((len(cases), 20), np.int32)
    for line, (_, tree) in zip(ids, cases, strict=True):
        line[: 1 + len(tree.prefix())] = [tokens.index(token) for token in ("count", *tree.prefix())]
    seek, threshold = (np.float32(column) for column in zip(*map(meaning, tokens), strict=True))
    report = np.broadcast_to(np.float32([[2], [0], [0]]), (len(tokens), 3, len(VALUES)))
    salience = {"kernel": np.full((len(VALUES), 1), 0.3, np.float32), "bias": np.zeros(1, np.float32)}
    weights = {"seek": seek, "threshold": threshold[:, None], "report": report, "salience": salience}
    result = jax.jit(AttentionModules(tokens).apply)({"params": weights}, stems[[row for row, _ in cases]], ids)

    for (row, tree), attention, value in zip(cases, *jax.device_get(result), strict=True):
        expected = {tuple(cells[row, index]) for index in symbolic.execute(tree, described[row])}
        assert {(x, y) for y, x in np.argwhere(attention.reshape(SIDE, SIDE) > 0.5)} == expected, tree
        assert round(float(value[0])) == len(expected)
