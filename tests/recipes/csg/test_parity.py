"""The renderer and CSGNet against what 3DCSGNet computed."""

import hashlib
import json
import os
import re
import types
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch

import jtrain
from benchmarks.peers.csg_train import CsgNet
from jtrain.contract.recipe import Step
from jtrain.main import main
from jtrain.recipes.csg import language, renderer
from jtrain.recipes.csg.compat.torch_import import convert_csgnet
from jtrain.recipes.csg.config import DecodeConfig
from jtrain.recipes.csg.language import STOP
from jtrain.recipes.csg.models import decoding
from jtrain.recipes.csg.recipe import CsgRecipe
from jtrain.storage.weights import as_variables, by_path
from tests.parity.weights import state_dict

pytestmark = pytest.mark.parity

CASES = Path(os.environ.get("JTRAIN_PARITY") or Path(__file__).parents[2] / "parity")


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def as_voxels(bits):
    return np.unpackbits(bits, 1).reshape(-1, 64, 64, 64).astype(bool)


def test_renderings_bit_for_bit():
    cases = json.loads((CASES / "csg_render.json").read_text())["cases"]
    programs = np.tile(language.instructions()[STOP], (len(cases), max(case["length"] for case in cases) + 1, 1))
    for program, case in zip(programs, cases, strict=True):
        # The parser refuses an invalid program, so it is given one token at a time.
        for step, token in enumerate(re.findall(r"\w+\(.*?\)|[-+*]", case["expression"])):
            program[step] = language.parse(token if len(token) > 1 else f"p(1,1,1,1)p(1,1,1,1){token}")[-1]
        if case["valid"]:
            np.testing.assert_array_equal(language.parse(case["expression"]), program[: case["length"]])
        if not (case["valid"] and case["in_vocabulary"]):
            with pytest.raises(language.ExpressionError):
                language.parse(case["expression"], on_vocabulary=True)
    grids = renderer.unpack(np.asarray(jax.jit(renderer.render, static_argnums=1)(programs, 64)))
    assert [hashlib.sha256(np.packbits(grid)).hexdigest() for grid in grids] == [case["sha256"] for case in cases]
    assert renderer.is_valid(programs[..., 0]).tolist() == [case["valid"] for case in cases]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder, arrays = tmp_path_factory.mktemp("csg"), np.load(CASES / "csg_model" / "case.npz")
    manifest = json.loads((CASES / "csg_model" / "manifest.json").read_text())["config"]
    tensors = {name: torch.as_tensor(tensor) for name, tensor in state_dict(CASES / "csg_model").items()}
    saved = tensors | {"_encoder.0.weight": tensors["conv1.weight"], "batchnorm_fc_1.weight": torch.ones(3)}
    torch.save({f"module.{name}": tensor for name, tensor in saved.items()}, folder / "model.pth")
    hidden = f"--config.model.decoder_hidden={manifest['hidden_size']}"
    assert main(["import", "--config=csg_net", hidden, f"{folder}/model.pth", f"--workdir={folder}/run"]) == 0
    run, lengths = jtrain.load(folder / "run"), manifest["program_lengths"]

    def joined(name):
        return np.concatenate([arrays[f"{name}_{length}"] for length in lengths])

    labels = [np.pad(arrays[f"labels_{n}"], ((0, 0), (0, max(lengths) - n)), constant_values=STOP) for n in lengths]
    case = types.SimpleNamespace(manifest=manifest, arrays=arrays, tensors=tensors, joined=joined)
    case.recipe, case.variables, case.labels = (
        CsgRecipe(run.config),
        as_variables(run.weights()),
        np.concatenate(labels),
    )
    case.solids, case.mask = renderer.pack(as_voxels(joined("voxels"))), np.ones(len(case.labels), bool)
    return case


def test_features_and_log_probabilities(case):
    features = jax.jit(lambda variables: case.recipe.model.apply(variables, case.solids, case.mask, method="encode"))
    assert_near(features(case.variables), case.joined("features"))
    scores = case.recipe.model.apply(case.variables, case.joined("features"), case.labels, method="teacher_force")
    lengths = case.manifest["program_lengths"]
    for length, rows in zip(lengths, np.split(np.asarray(scores), len(lengths)), strict=True):
        assert_near(rows[:, : length + 1, case.arrays["columns"]], case.arrays[f"log_probs_{length}"])


def test_the_loss_of_mixed_lengths_and_its_gradients(case):
    def loss(params, batch):
        term = case.recipe.loss(case.variables | {"params": params}, batch, Step(False, jax.random.key(0)))[0]["loss"]
        return term.total / term.count

    batch = {"tokens": case.labels, "mask": case.mask}
    value, gradients = jax.jit(jax.value_and_grad(loss))(case.variables["params"], batch)
    assert_near(value, case.arrays["loss"])
    assert_near(jax.jit(optax.tree.norm)(gradients), case.arrays["grad_norm"])
    for name, expected in zip(case.arrays["grad_names"], case.arrays["grad_norms"], strict=True):
        (path,) = convert_csgnet({str(name): case.tensors[name].numpy()}, 5)
        # One ReLU whose input rounds to the other side of 0 moves the norms below it by more than 1e-4.
        np.testing.assert_allclose(np.linalg.norm(by_path({"params": gradients})[path]), expected, rtol=2e-3)


@pytest.mark.parametrize("kind", ["greedy", "beam"])
def test_decoding_without_the_grammar(case, kind):
    width, length = 1 if kind == "greedy" else case.manifest["beam_width"], case.manifest["decode_steps"]
    config = DecodeConfig(beam=width, max_length=length, grammar=False)
    found = jax.jit(lambda own, *inputs: decoding.decode([(case.recipe.model, own)], *inputs, config))(
        case.variables, case.solids, case.mask
    )
    expected = case.joined(f"{kind}_tokens").reshape(-1, length)
    np.testing.assert_array_equal(found.tokens, np.where((expected == STOP).cumsum(1), STOP, expected))
    if kind == "beam":
        assert_near(found.log_probability, case.joined("beam_log_probs").ravel())


def test_the_benchmarks_peer_is_the_same_model(case):
    peer, length = CsgNet(case.manifest["hidden_size"]).eval(), case.manifest["program_lengths"][0]
    peer.load_state_dict(case.tensors, strict=False)
    voxels, labels = as_voxels(case.arrays[f"voxels_{length}"]), case.arrays[f"labels_{length}"]
    loss = peer(torch.tensor(voxels).float(), torch.tensor(labels).long())
    loss.backward()
    assert_near(loss.item(), case.arrays[f"loss_{length}"])
    norm = torch.nn.utils.get_total_norm([weight.grad.double() for weight in peer.parameters()])
    assert_near(norm.item(), case.arrays[f"grad_norm_{length}"])
