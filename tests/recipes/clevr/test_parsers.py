"""Properties of prefix programs and run-length masks, on seeded random input."""

import itertools
import random

import numpy as np
import pytest

from jtrain.recipes.clevr import programs
from jtrain.recipes.clevr.data import masks
from tests.recipes.clevr.support import as_nodes

UNARY, BINARY = ("count", "unique", "filter_color[red]", "relate[left]"), ("union", "equal_size", "less_than")


def grow(rng, depth):
    count = rng.choice((0, 1, 1, 2)) if depth else 0
    return programs.Tree(
        rng.choice((("scene",), UNARY, BINARY)[count]), tuple(grow(rng, depth - 1) for _ in range(count))
    )


def with_brackets(tree):
    return tree.token + (f"( {', '.join(map(with_brackets, tree.inputs))})" if tree.inputs else "")


def test_a_tree_comes_back_from_its_tokens_its_text_and_its_nodes():
    rng = random.Random(0)
    for tree in (grow(rng, 5) for _ in range(300)):
        nodes = as_nodes(tree, [])
        padded = [node | {"value_inputs": [f" {value} " for value in node["value_inputs"]]} for node in nodes]
        padded = [node | {"inputs": [*map(rng.choice((str, float)), node["inputs"])]} for node in padded]
        for tokens in (programs.split_program(with_brackets(tree)), *map(programs.from_nodes, (nodes, padded))):
            assert programs.parse(tokens) == tree


def test_any_tokens_give_a_whole_tree_that_begins_with_them():
    rng = random.Random(1)
    for _ in range(500):
        tokens = rng.choices(("scene", *UNARY, *BINARY), k=rng.randrange(12))
        whole = programs.parse(tokens).prefix()
        assert whole == (tokens + ["scene"] * len(whole))[: len(whole)]
        assert sum(programs.arity(token) - 1 for token in whole) == -1


def test_nodes_that_loop_or_double_without_end_are_refused():
    scene = {"function": "scene", "inputs": []}
    with pytest.raises(ValueError, match="earlier nodes"):
        programs.from_nodes([scene, {"function": "count", "inputs": [1]}])
    with pytest.raises(ValueError, match="more than 200"):
        programs.from_nodes([scene, *({"function": "union", "inputs": [n, n]} for n in range(60))])


def read_mask(runs, size):
    (found,) = masks._read_runs({"objects": [{}], "obj_mask": {"1": ",".join(map(str, runs))}}, size)
    return masks.decode(found, size)


def test_a_mask_comes_back_from_its_runs_and_any_changed_run_is_refused():
    rng = np.random.default_rng(2)
    for _ in range(200):
        mask = rng.random(rng.integers(1, 9, 2)) < rng.choice([0, 0.2, 0.8, 1])
        runs = [0] * int(mask.flat[0]) + [len([*run]) for _, run in itertools.groupby(mask.flat)]
        np.testing.assert_array_equal(read_mask(runs, mask.shape), mask)
        runs[rng.integers(len(runs))] += int(rng.choice([-99, -1, 1, 2**31, 2**32, 2**62]))
        with pytest.raises(ValueError, match="a mask has"):
            read_mask(runs, mask.shape)
