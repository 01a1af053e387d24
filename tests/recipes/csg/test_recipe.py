import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image

import jtrain
from benchmarks.peers import csg_render
from jtrain.contract.checks import init_key
from jtrain.recipes.csg import language, renderer
from jtrain.recipes.csg.config import DecodeConfig
from jtrain.recipes.csg.data import demo
from jtrain.recipes.csg.language import START, STOP
from jtrain.recipes.csg.models import decoding
from jtrain.recipes.csg.models.csgnet import max_pool
from jtrain.recipes.csg.recipe import CsgRecipe
from jtrain.storage.weights import as_variables
from jtrain.training.job import Job
from tests.support import assert_same_bits, latest_weights, rows, saved_steps

TINY = {"batch_size": 4, "data.grid": 16, "data.max_tokens": 3, "decode.max_length": 4, "decode.beam": 3}
TINY |= {"model.embedding": 16, "model.decoder_hidden": 32, "optimizer.warmup_steps": 5}
PROGRAMS = ["sp(32,32,32,24)", "cu(24,24,24,32)sp(32,32,32,16)-", "cy(16,16,32,12,28)cu(48,48,32,24)+"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a run of the matcher that has memorised three programs. Its `data.test` names a missing file."""
    folder = tmp_path_factory.mktemp("csg")
    (file := folder / "programs.txt").write_text("\n".join(PROGRAMS))
    missing = {"data.test": folder / "missing.txt"}
    jtrain.train(
        jtrain.get_config("csg", TINY | {"data.train": file, "data.valid": file, "steps": 80} | missing), folder / "run"
    )
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return jtrain.load(folder / "run", overrides={"data.centre": False})


def test_it_learns_and_predicts_with_a_picture_and_a_model(folder, run, tmp_path):
    scores = rows(folder / "run", "valid")[-1]
    assert (scores["iou"], scores["token_accuracy"], scores["valid_programs"]) == (1, 1, 1)
    assert 0.99 < scores["iou_plus_one"] < 1
    voxels = csg_render.render(language.parse(PROGRAMS[2]))[::4, ::4, ::4]
    np.save(tmp_path / "$(two) <b>.npy", np.stack([voxels, 0 * voxels]))
    inputs = [folder / "programs.txt", tmp_path, "sp(1,2,3)", np.ones((3, 3, 3))]
    *listed, array, empty, malformed, full = run.predict(inputs)
    assert [row["program"] for row in (*listed, array)] == [*PROGRAMS, PROGRAMS[2]]
    assert "is empty" in empty["error"] and "column 1" in malformed["error"] and full["valid"]
    assert full["iou"] == csg_render.render(language.parse(full["program"]))[::4, ::4, ::4].mean()
    assert Path(array["figure"]).name.startswith("two-b-npy-0-")
    assert len(Image.open(array["figure"]).getcolors(100_000)) > 20
    assert "union() {" in Path(array["scad"]).read_text()


@pytest.mark.parametrize("kind", ["programs", "shapes"])
def test_the_test_split_is_scored(folder, kind, tmp_path, messages):
    tested, file = [PROGRAMS[1], "cu(32,32,32,8)"], tmp_path / ("test.txt" if kind == "programs" else "test.npy")
    targets = np.stack([csg_render.render(language.parse(program))[::4, ::4, ::4] for program in tested])
    if kind == "programs":
        file.write_text("\n".join(tested))
    else:
        np.save(file, targets)
    run = jtrain.load(folder / "run", overrides={"data.test": file, "data.centre": False, "data.fill": False})
    scores = run.evaluate(tmp_path / "results.jsonl", split="test")
    programs = [json.loads(line)["program"] for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    rendered = np.stack([csg_render.render(language.parse(program))[::4, ::4, ::4] for program in programs])
    expected = (rendered & targets).sum((1, 2, 3)) / (rendered | targets).sum((1, 2, 3))
    assert programs[0] == tested[0] and scores["count"] == 2 and scores["iou"] == pytest.approx(expected.mean())
    assert ("1 of the 2 programs of the test split overlap with the training" in messages.text) == (kind == "programs")


def test_validation_shapes_that_are_in_the_training_data_are_warned_of(folder, tmp_path, messages):
    shapes = np.stack([demo.furniture("train", number) for number in range(4)])
    np.save(tmp_path / "train.npy", shapes[:2])
    np.save(tmp_path / "valid.npy", shapes[1:])
    keys = {"data.train": tmp_path / "train.npy", "data.valid": tmp_path / "valid.npy", "init_from": folder / "run"}
    Job(jtrain.get_config("csg_self_train", TINY | keys))
    assert "1 of the 3 shapes of the valid split overlap" in messages.text and "valid.npy[0]" in messages.text


def test_a_run_refuses_to_resume_on_other_programs(folder, run, tmp_path):
    (tmp_path / "other.txt").write_text("\n".join(["sp(32,32,32,20)", *PROGRAMS[1:]]))
    config = jtrain.get_config(run.config, {"data.train": tmp_path / "other.txt", "data.centre": True, "steps": 81})
    with pytest.raises(jtrain.InputError, match=r"data.* changed"):
        jtrain.train(config, shutil.copytree(folder / "run", tmp_path / "run"))


def test_the_matchers_steps_give_what_its_one_pass_does(run):
    model, variables = CsgRecipe(run.config).model, as_variables(run.weights())
    a, b, c, d, union, difference = 5, 700, 3000, 6000, STOP - 3, STOP - 1
    labels = jnp.array([[a, b, c, d, union, difference, union, STOP], [d, c, union, a, difference, STOP, STOP, STOP]])

    @jax.jit
    def by_steps_and_at_once(labels):
        solids, mask = renderer.render(renderer.to_instructions(labels), 16), jnp.ones(2, bool)
        encoded = model.apply(variables, solids, mask, method="encode")

        def step(state, previous):
            return model.apply(variables, encoded, previous, state, method="step")[::-1]

        previous = jnp.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=START)
        scores = jax.lax.scan(step, model.apply(variables, encoded, method="initial_state"), previous.T)[1].swapaxes(
            0, 1
        )
        return scores, model.apply(variables, solids, mask, labels, False)

    scores, forced = by_steps_and_at_once(labels)
    np.testing.assert_allclose(np.exp(scores).sum(-1), 1, rtol=1e-4)
    expected = np.take_along_axis(scores, labels[..., None], -1)[..., 0]
    np.testing.assert_allclose(forced.log_probabilities, expected, rtol=1e-3, atol=1e-3)


def test_the_grammar_makes_an_untrained_networks_beams_valid_and_the_best_fit_wins():
    recipe = CsgRecipe(
        jtrain.get_config("csg_net", {"data.grid": 16, "model.channels": [2], "model.decoder_hidden": 8})
    )
    solids = renderer.pack(np.random.default_rng(0).random((3, 16, 16, 16)) < 0.5)

    @jax.jit
    def decode():
        variables, mask = recipe.init(init_key(0)), jnp.ones(3, bool)
        variables["params"]["output"]["bias"] = jnp.zeros(STOP + 1).at[STOP].set(-20)
        configs = [DecodeConfig(beam=6, max_length=7, grammar=grammar) for grammar in (False, True)]
        free, constrained = (decoding.decode([(recipe.model, variables)], solids, mask, config) for config in configs)
        return (
            free,
            constrained,
            decoding.rerank_by_iou(constrained, solids),
            renderer.program_iou(renderer.to_instructions(free.tokens[::6]), solids),
        )

    free, constrained, best, free_scores = jax.device_get(decode())
    assert free.truncated.all() and not free_scores.any() and not constrained.truncated.any()
    for voxels, beams, chosen in zip(
        renderer.unpack(solids), constrained.tokens.reshape(3, 6, 7), best.tokens, strict=True
    ):
        assert len({*map(tuple, beams.tolist())}) == 6
        programs = [language.parse(language.to_text(program)) for program in language.instructions()[beams]]
        drawn = [csg_render.render(program)[::4, ::4, ::4] for program in programs]
        assert chosen.tolist() == beams[np.argmax([(x & voxels).sum() / (x | voxels).sum() for x in drawn])].tolist()


def test_pooling_gives_ties_to_the_voxel_that_pytorch_does():
    x = np.random.default_rng(0).integers(3, size=(2, 4, 4, 4, 3)).astype(np.float32)
    theirs = torch.tensor(x, requires_grad=True)
    torch.nn.functional.max_pool3d(theirs.permute(0, 4, 1, 2, 3), 2).sum().backward()
    np.testing.assert_array_equal(jax.grad(lambda x: max_pool(x).sum())(x), theirs.grad)


@pytest.mark.slow
def test_csgnet_stops_early_and_comes_back_with_its_lowest_loss(folder, tmp_path):
    (tmp_path / "valid.txt").write_text("sp(32,32,32,20)\n" + PROGRAMS[1])
    keys = TINY | {
        "data.train": folder / "programs.txt",
        "data.valid": tmp_path / "valid.txt",
        "model.channels": [2, 4],
    }
    keys |= {"steps": 200, "eval_every": 4, "early_stopping.patience": 3, "checkpoint.keep": 1, "remat": True}
    keys |= {"batch_size": 2, "optimizer.accumulate": 2, "optimizer.learning_rate": 0.02}
    run = jtrain.train(jtrain.get_config("csg_net", keys), tmp_path / "run")
    losses = {row["step"]: row["loss"] for row in rows(tmp_path / "run", "valid")}
    assert run.step == min(losses, key=losses.get) == max(losses) - 3 * 4
    assert run.evaluate()["loss"] == pytest.approx(losses[run.step])


def test_self_training_keeps_each_shapes_best_program_and_resumes_exactly(folder, tmp_path):
    np.save(tmp_path / "shapes.npy", np.stack([demo.furniture("train", number) for number in range(6)]))
    keys = TINY | {"data.train": tmp_path / "shapes.npy", "data.valid": tmp_path / "shapes.npy", "eval_every": 0}
    keys |= {"self_training.round_steps": 8, "self_training.refine": 1, "optimizer.learning_rate": 0.02}
    with pytest.raises(jtrain.InputError, match="starts from a trained model"):
        jtrain.train(jtrain.get_config("csg_self_train", keys), tmp_path / "cold")
    keys |= {"init_from": folder / "run", "steps": 24, "checkpoint.every": 7, "checkpoint.keep": 9}
    run = jtrain.train(jtrain.get_config("csg_self_train", keys), tmp_path / "whole")
    tables = [jtrain.load(tmp_path / "whole", checkpoint=step).weights() for step in (7, 24)]
    shutil.copytree(tmp_path / "whole", tmp_path / "parts", ignore=shutil.ignore_patterns("16", "21", "24"))
    assert saved_steps(tmp_path / "parts")[-1] == 14
    jtrain.train(jtrain.get_config("csg_self_train", keys), tmp_path / "parts")
    assert_same_bits(latest_weights(tmp_path / "parts"), tables[-1])

    first, last = (table["best_programs/iou"] for table in tables)
    assert (last >= first).all() and (last > first).any() and first.min() > 0
    shapes = renderer.unpack(CsgRecipe(run.config).training_data().dataset.items)
    for voxels, tokens, score in zip(shapes, tables[-1]["best_programs/tokens"], last, strict=True):
        drawn = csg_render.render(language.instructions()[tokens])[::4, ::4, ::4]
        assert score == pytest.approx((drawn & voxels).sum() / (drawn | voxels).sum())
    start, end = rows(tmp_path / "whole", "valid")
    assert end["iou"] > start["iou"] + 0.05 and 0 < end["loss"] < 100


@pytest.mark.parametrize("geometric", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_only_geometric_init_gives_overlapping_primitives_like_weights(geometric):
    recipe = CsgRecipe(jtrain.get_config("csg_net_small", {"model.geometric_init": geometric}))
    params = jax.jit(recipe.init)(jax.random.key(0))["params"]
    tokens = np.random.default_rng(0).choice(language.PRIMITIVES, 300, replace=False)
    solids, pairs = renderer.render_primitives(language.instructions()[tokens], 16), np.triu_indices(300, 1)
    overlaps = renderer.iou(solids[pairs[0]], solids[pairs[1]])
    for table in (params["embed"]["embedding"], params["output"]["kernel"].T):
        likeness = np.corrcoef(table[tokens])[pairs]
        assert (likeness[overlaps > 0.5].mean() > likeness[overlaps == 0].mean() + 0.3) == geometric
