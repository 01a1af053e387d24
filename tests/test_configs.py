"""Every shipped config, shrunk, through its whole life."""

import concurrent.futures
import itertools
import json
import multiprocessing
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import jtrain
import tests.no_curves  # noqa: F401
from jtrain.config.files import shipped_configs
from jtrain.schema.keys import flatten
from tests.recipes.caption.support import TINY as CAPTION
from tests.recipes.classify.support import TINY as CLASSIFY
from tests.recipes.clevr.support import TINY as CLEVR
from tests.recipes.layout.support import TINY as LAYOUT
from tests.recipes.layout.support import write_bert
from tests.support import RELEASES, TINY_SEQ2SEQ, assert_same_bits, rows

RELEASED = {name: stored for release in RELEASES.values() for name, stored in release["shrunk_configs"].items()}
CSG = {"data.grid": 16, "decode.beam": 2, "model.channels": [2], "model.embedding": 8, "model.decoder_hidden": 8}
SMALL_MASKS = {"model.mask.size": [8, 8], "model.mask.widths": [4], "model.baseline.attention": 8}
FEW_SCENES = {"data.demo_examples": 2, "data.valid_first": 4, "data.demo_grid": None}
SHRUNK = {
    "ocr": TINY_SEQ2SEQ,
    "classify": CLASSIFY | {"data.tasks": [], "metrics.tasks": [], "data.demo_examples": 40},
    "caption": CAPTION,
    "clevr": CLEVR | SMALL_MASKS | FEW_SCENES | {"model.text.layers": 1},
    "layout": LAYOUT,
    "csg": CSG,
    "mlp": {},
}
SHORT = {"steps": 2, "eval_every": 1, "checkpoint.keep": 2, "batch_size": 4, "eval_examples": 4}
FEW = {"data.buckets": 1, "data.demo_examples": 8}
STARTS = {
    "caption_scst": {"init_from": "caption"},
    "caption_clotho_scst": {"init_from": "caption_clotho"},
    "clevr_joint": {"start.generator": "clevr_generator"},
    "clevr_joint_full": {"start.generator": "clevr_generator_full"},
    "csg_self_train": {"init_from": "csg"},
}
# By device count. The other recipes learn and predict in their own quick tests.
QUICK = {1: ("classify", "fizzbuzz"), 2: ("ocr", "xor")}


def shrunk(name, folder):
    config = jtrain.get_config(name)
    keys = {key: value for key, value in FEW.items() if key in flatten(config)} | SHRUNK[config.recipe] | SHORT
    if name == "ocr_ppocr":  # Its sizes are not keys.
        keys = FEW | SHORT
    keys["optimizer.accumulate"] = min(config.optimizer.accumulate, 2)
    if config.model.get("bert"):
        write_bert(folder / "bert")
        keys["model.bert"] = folder / "bert"
    if name in ("csg", "csg_net", "csg_net_small"):  # The built-in validation set takes minutes to search.
        (folder / "valid.txt").write_text("sp(32,32,32,24)\ncu(24,24,24,32)sp(32,32,32,16)-\n")
        keys["data.train"] = keys["data.valid"] = folder / "valid.txt"
    if config.init_from:  # The pretrained model is larger than the shrunk one.
        keys["partial_start"] = True
    for key, start in STARTS.get(name, {}).items():
        keys[key] = folder / start
        jtrain.train(jtrain.get_config(shrunk(start, folder), {"steps": 0}), keys[key])
    return jtrain.get_config(config, keys)


def sample_input(run):
    sample = run._recipe.sample_input(run._recipe.folder)
    first, *flags = [sample] if isinstance(sample, str) else sample
    return first, {f"predict.{flag[2:]}": value for flag, value in zip(flags[::2], flags[1::2], strict=True)}


def assert_stores_the_released_names(name, run, folder):
    released = RELEASED.get(name)
    while isinstance(released, str):  # It names a config that stores the same.
        released = RELEASED[released]
    if released:
        modules = (entry.rpartition("/") for entry in released["paths"])
        paths = {f"{path}/{leaf}" for path, _, leaves in modules for leaf in leaves.split(",")}
        added = {f"tuned/{x}" for x in run.assets["tuned"]} if run.config.recipe == "ocr" else set()
        if name == "layout_coco_small":
            added = {"params/inventory/kernel", "params/inventory/bias"}
        assert set(run.weights()) == paths | added
        assert {*json.loads((folder / "config.json").read_text("utf-8"))["assets"]} >= {*released["assets"]}


def kind(example):
    return {name: (x.shape, x.dtype) for name, x in example.items()}


def live(name, folder, devices):
    assert jax.device_count() == devices
    config = shrunk(name, folder)
    trained = jtrain.train(config, folder / "whole")
    assert_stores_the_released_names(name, trained, folder / "whole")
    (item, keys), last = sample_input(trained), rows(folder / "whole", "valid")[-1]
    assert np.isfinite(last["loss"]) and not rows(folder / "whole", "train")[-1]["skipped"]

    shutil.rmtree(shutil.copytree(folder / "whole", folder / "resumed") / "checkpoints/2")
    jtrain.train(config, folder / "resumed")
    assert rows(folder / "resumed", "valid") == rows(folder / "whole", "valid")
    keys |= {"predict.output": folder} if config.recipe in ("layout", "csg") or "clevr_ref" in name else {}
    whole, resumed = (jtrain.load(folder / run, checkpoint="latest", overrides=keys) for run in ("whole", "resumed"))
    assert_same_bits(resumed.weights(), whole.weights())

    resumed.export(folder / "export")
    assert not [file.name for file in (folder / "export").iterdir() if bytes(folder) in file.read_bytes()]
    exported = jtrain.load(folder / "export", overrides=keys | {"data.valid": config.data.valid})
    assert_same_bits(exported.weights(), whole.weights())
    scores = exported.evaluate()
    assert scores["count"] >= last["count"] and {config.checkpoint.metric, "loss"} <= scores.keys()
    with mock.patch.object(exported._evaluator, "infer", wraps=exported._evaluator.infer) as infer:
        (predicted,) = exported.predict(item)
    if config.recipe != "clevr":
        assert kind(infer.call_args.args[1][0]) in map(kind, exported._recipe.prediction_examples())
    assert "error" not in predicted and [predicted] == whole.predict(item)


BY_HAND = ("ocr_vietocr", "classify", "caption", "caption_scst", "clevr_engine", "clevr_joint", "layout", "csg")


@pytest.mark.parametrize("name", ["fizzbuzz", "ocr", *(pytest.param(x, marks=pytest.mark.slow) for x in BY_HAND)])
def test_a_users_loop_ends_with_the_weights_of_train(name, tmp_path):
    folder = tmp_path
    config = shrunk(name, folder)
    config.steps_per_call = 1  # In a loop, XLA may fuse and round otherwise.
    jtrain.train(config, folder / "trained")
    state = jtrain.create_state(config)
    step = jax.jit(jtrain.train_step, donate_argnums=0, compiler_options=state.compiler_options)
    for batch in itertools.islice(jtrain.batches(state), config.steps):
        state, _ = step(state, batch)
    terms = jax.jit(jtrain.eval_step)(state, next(jtrain.batches(state, "valid")))
    assert all(np.isfinite(term.total) for term in terms.values())
    jtrain.save(state, folder / "own")

    item, keys = sample_input(jtrain.load(folder / "trained"))
    own, trained = (jtrain.load(folder / run, checkpoint="latest", overrides=keys) for run in ("own", "trained"))
    tuned = {path: x for path, x in trained.weights().items() if path.startswith("tuned/")}
    assert_same_bits(own.weights() | tuned, trained.weights())
    before = set(folder.rglob("*"))
    (batch,) = own.examples([item, item])
    assert all(len(x) == 2 for x in jax.eval_shape(own.recipe.infer, own.variables, batch).values())
    assert set(folder.rglob("*")) == before


def use_two_devices():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(scope="module")
def two_devices():
    """JAX's device count is fixed once it starts, so these need a process of their own."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_two_devices) as process:
        yield process


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        pytest.param(name, devices, marks=() if name in QUICK[devices] else pytest.mark.slow)
        for name in shipped_configs()
        for devices in (1, 2)
    ],
)
def test_it_trains_resumes_bit_for_bit_evaluates_predicts_exports_and_loads(name, devices, tmp_path, two_devices):
    if devices == 1:
        live(name, tmp_path, jax.device_count())
    else:
        two_devices.submit(live, name, tmp_path, 2).result()
