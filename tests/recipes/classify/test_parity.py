"""The backbones, with the same weights, against numbers that torchvision computed."""

import json
import os
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import torch

import jtrain
from jtrain.contract.checks import variable_shapes
from jtrain.main import main
from jtrain.recipes.classify.losses import classification_loss
from jtrain.recipes.classify.recipe import ClassifyRecipe
from jtrain.storage.weights import as_variables, by_path
from tests.parity.weights import state_dict
from tests.support import flags

CASES = Path(os.environ.get("JTRAIN_PARITY") or Path(__file__).parents[2] / "parity")


@pytest.mark.parity
@pytest.mark.parametrize("name", ["resnet18", pytest.param("densenet121", marks=pytest.mark.slow)])
def test_features_logits_loss_and_gradient_norms(name, tmp_path):
    manifest, case = (
        json.loads((CASES / name / "manifest.json").read_text())["config"],
        np.load(CASES / name / "case.npz"),
    )
    # As MoCo-CXR saves it, and for DenseNet under the old spelling of its layers.
    tensors = {
        f"module.{'model.' * (not key.startswith('fc.'))}{key.replace('.norm1.', '.norm.1.')}": torch.tensor(tensor)
        for key, tensor in state_dict(CASES / name).items()
    }
    if name == "resnet18":
        tensors |= {"module.model.fc.weight": torch.zeros(1000, 512), "module.model.fc.bias": torch.zeros(1000)}
    torch.save(
        {"model_state": tensors, "model_name": name, "ckpt_info": {"auroc": np.float64(0.9)}}, tmp_path / "best.pth.tar"
    )
    tasks = [f"task {number}" for number in range(manifest["num_outputs"])]
    keys = flags({"model.backbone": manifest["model"], "data.tasks": tasks, "metrics.tasks": []})
    assert main(["import", "--config=chexpert", f"{tmp_path}/best.pth.tar", f"--workdir={tmp_path}/run", *keys]) == 0
    run = jtrain.load(tmp_path / "run")
    model, variables = ClassifyRecipe(run.config).model, as_variables(run.weights())
    assert sum(x.size for x in jax.tree.leaves(variables["params"])) == manifest["parameter_count"]

    def loss(params, variables, images):
        real = np.ones(len(images), bool)
        (logits, _, _), kept = model.apply(
            variables | {"params": params},
            images,
            real,
            training=False,
            capture_intermediates=lambda m, _: m.name == "backbone",
        )
        term = classification_loss(logits, case["labels"], real.astype(np.float32), False, "ignore")
        return term.total / term.count, (logits, kept["intermediates"]["backbone"]["__call__"][0].mean((1, 2)))

    differentiate = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (value, (logits, features)), gradients = differentiate(
        variables["params"], variables, case["inputs"].transpose(0, 2, 3, 1)
    )
    stem = gradients["backbone"].get("conv1") or gradients["backbone"]["features.conv0"]
    norm = jax.jit(optax.tree.norm)
    ours = {
        "features": features,
        "logits": logits,
        "loss": value,
        "grad_norm": norm(gradients),
        "grad_norm_stem": norm(stem),
    }
    for key, actual in ours.items():
        np.testing.assert_allclose(actual, case[key], rtol=0, atol=1e-4 * np.abs(case[key]).max(), err_msg=key)


@pytest.mark.parametrize(("backbone", "published"), [("resnet50", 25_557_032), ("resnet101", 44_549_160)])
def test_the_deep_resnets_have_torchvisions_sizes(backbone, published):
    config = jtrain.get_config("chexpert", {"model.backbone": backbone, "data.tasks": [str(n) for n in range(1000)]})
    assert sum(x.size for x in by_path(variable_shapes(ClassifyRecipe(config))["params"]).values()) == published
