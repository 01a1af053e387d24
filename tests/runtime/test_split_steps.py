"""Every architecture's steps lower for accelerators, and stay split across devices."""

import re

import jax
import numpy as np
import pytest

import jtrain
from jtrain.commands.check import trace_steps
from jtrain.data.pipeline.batches import BatchReader
from jtrain.runtime.compilation.hlo import collectives
from jtrain.schema.keys import flatten
from jtrain.training.job import Job
from tests.recipes.layout.support import write_bert
from tests.support import DEVICES
from tests.test_configs import FEW, SHRUNK

BATCH_SIZE = 16

BEAM = {"decode.beam": 3}
DROPOUT = {"model.dropout": 0.2, "model.encoder_dropout": 0.2}
LSTM_DROPOUT = {"model.text.layers": 2, "model.text.dropout": 0.2}
SCORER = {"reinforce.reward": f"{__name__}:count_letters"}
ACCUMULATE = {"optimizer.accumulate": 2}
SHARDED = {"shard_weights": True}
CASES = {
    "ocr ctc": ("ocr", {"decode.method": "ctc"}),
    "ocr joint": ("ocr", BEAM | DROPOUT | {"decode.method": "joint", "loss.input_noise": 0.3}),
    "ocr transformer": ("ocr_vietocr", BEAM | DROPOUT | {"remat": True}),
    "ocr seq2seq": ("ocr_vietocr_seq2seq", BEAM | SHARDED),
    "resnet": ("classify", ACCUMULATE),
    "densenet": ("chexpert", {"model.backbone": "densenet121"}),
    "vit": ("classify_finetune", {"model.backbone": "vit_tiny_patch16_224", "model.drop_path": 0.3, "remat": True}),
    # At 32 px the last maps are 1 x 1, and there XLA fails to merge the forward passes of `loss` and `infer`.
    "convnext": ("classify_finetune", {"model.backbone": "convnext_atto", "augment.mixup": 1.0, "data.size": 64}),
    "caption gru": ("caption", {"model.decoder": "gru", "loss.scheduled_sampling": "linear"}),
    "caption attention": ("caption_clotho", BEAM),
    "caption transformer": ("caption", BEAM | {"model.decoder": "transformer"}),
    "caption cider": ("caption_scst", {}),
    "caption scorer": ("caption_scst", SCORER),
    "clevr generator": ("clevr_generator", BEAM | LSTM_DROPOUT | ACCUMULATE | SHARDED),
    "clevr residual": ("clevr_engine_full", {}),
    "clevr reinforce": ("clevr_joint", {}),
    "clevr masks": ("clevr_ref", {}),
    "clevr letters": ("clevr_text", {}),
    "clevr baseline": ("clevr_baseline", {}),
    "layout": ("layout", {"decode.temperature": 1.0}),
    "layout bert": ("layout_coco", ACCUMULATE | {"model.head": "box", "loss.teacher_forcing": False}),
    "layout inventory": ("layout", {"model.inventory": 2}),
    "csg net": ("csg_net", ACCUMULATE | {"decode.refine": 1}),
    "csg self-training": ("csg_self_train", {"self_training.refine": 1, "self_training.real_share": 0.5}),
    "mlp": ("fizzbuzz", ACCUMULATE),
}
SCORED = []


def count_letters(candidates, references):
    SCORED.append(len(candidates))
    return [len(candidate) - len(texts[0]) for candidate, texts in zip(candidates, references, strict=True)]


def cases(*quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in CASES]


def build(case, folder, devices, **keys):
    name, own = CASES[case]
    config = jtrain.get_config(name)
    few = {key: value for key, value in FEW.items() if key in flatten(config)}
    keys = few | SHRUNK[config.recipe] | {"optimizer.accumulate": 1, "batch_size": BATCH_SIZE} | own | keys
    if config.model.get("bert"):
        keys["model.bert"] = folder / "bert"
        if not keys["model.bert"].exists():
            write_bert(keys["model.bert"])
    if name == "csg_net":
        (folder / "programs.txt").write_text("sp(32,32,32,24)\ncu(24,24,24,32)sp(32,32,32,16)-\n")
        keys["data.train"] = keys["data.valid"] = folder / "programs.txt"
    return Job(jtrain.get_config(config, keys), check_start=False, devices=jax.devices()[:devices])


def size(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def lower_for_accelerators(case, folder):
    for traced in trace_steps(build(case, folder, DEVICES)).values():
        for platform in ("cuda", "tpu"):
            program = traced.lower(lowering_platforms=(platform,)).as_text()
            assert "func.func public @main" in program
            # CUDA's assembler may drop the `abs` of an integer, as it did for CSG's cubes on an H100.
            assert not re.search(r"stablehlo\.abs .*[<x]i\d+>", program)


@pytest.mark.parametrize("case", cases("ocr ctc", "caption cider", "csg net", "mlp"))
def test_the_steps_lower_for_cuda_and_tpu(case, tmp_path, on_devices):
    if case == "caption scorer":
        pytest.skip("JAX lowers a host callback only for a platform that is present")
    on_devices(lower_for_accelerators, case, tmp_path)


def stay_split(case, folder):
    job = build(case, folder, DEVICES)
    alone = trace_steps(build(case, folder, 1, batch_size=BATCH_SIZE // DEVICES))
    settings, state = job.settings, job.templates
    # BatchNorm adds up its sums forward, backward and again under remat. Terms and counts are a few scalars.
    statistics, scalars = 4 * size(state.collections.get("batch_stats")), 128
    for name, traced in trace_steps(job).items():
        compiled = traced.lower().compile()
        found = collectives(compiled.as_text())
        summed = sum(x.bytes for x in found if x.kind == "all-reduce")
        moved = sum(x.bytes for x in found if x.kind != "all-reduce")
        weights = size(state.variables) if settings.shard_weights else 0
        if name == "train":
            assert summed <= size(state.params) + statistics + scalars + 8 * BATCH_SIZE * (case == "caption scorer")
            assert moved <= weights or case == "caption scorer", found  # A scorer on the host needs every caption.
        else:
            results = 0 if name == "eval" else 64 * BATCH_SIZE  # Every device keeps each row's new program.
            assert summed <= scalars and moved <= weights + results, (name, found)
        looped = [x for x in found if x.in_loop]
        each_micro_batch = statistics if name == "train" and settings.optimizer.accumulate > 1 else 0
        assert sum(x.bytes for x in looped) <= each_micro_batch, (name, looped)
        # A device does the work of its own rows, and beyond that only adds up what the others send.
        flops, own_flops = (x.cost_analysis()["flops"] for x in (compiled, alone[name].lower().compile()))
        assert flops <= 1.03 * own_flops + summed, name


@pytest.mark.parametrize("case", cases("clevr residual", "mlp"))
def test_no_step_gathers_the_batch_communicates_in_a_loop_or_repeats_work(case, tmp_path, on_devices):
    on_devices(stay_split, case, tmp_path)


@pytest.mark.parametrize("case", cases("ocr ctc"))
def test_no_convolution_misses_the_fast_kernel_inside_the_loop_over_micro_batches(case, tmp_path):
    if jax.default_backend() != "cpu":
        pytest.skip("only XLA's CPU compiler has one fast layout")
    traced = trace_steps(build(case, tmp_path, 1, **ACCUMULATE | {"batch_size": 8}))["train"]
    layouts = set(re.findall(r"dim_labels=(\w+->\w+)", traced.lower().compile().as_text()))
    assert layouts <= {"b01f_01io->b01f"}
    assert layouts or not case.startswith("ocr")


def run_steps(job, state):
    """Return what each step gives, from these values of the state, on a batch whose last rows are padding."""
    state = jax.tree.unflatten(jax.tree.structure(job.templates), jax.tree.leaves(state))
    state, results = job.devices.place(state), {}
    steps = {name: traced.lower().compile() for name, traced in trace_steps(job).items()}

    def batch(source, rows, seed=None):
        return job.devices.put(BatchReader(source, [np.arange(rows - 3) % len(source)], range(rows), seed)(0))

    results["eval"] = jax.device_get(steps["eval"](state.variables, batch(job.data.validation["valid"], BATCH_SIZE)))
    results["eval"] = results["eval"][0], {name: x[:-3] for name, x in results["eval"][1].items()}
    if "refresh" in steps:
        state = steps["refresh"](state, batch(job.data.training, BATCH_SIZE))
    state, report = steps["train"](state, batch(job.data.training, BATCH_SIZE * job.optimizer.accumulate, seed=0))
    assert not report.skipped
    means = {name: term.total / term.count for name, term in report.terms.items()}
    return jax.device_get(results | {"train": (means, report.gradient_norm, state.collections)})


def assert_trees_agree(actual, expected):
    def compare(path, actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, err_msg=jax.tree_util.keystr(path))

    jax.tree.map_with_path(compare, actual, expected)


def agree_with_one_device(case, folder, keys=()):
    one, several = (build(case, folder, devices, **dict(keys)) for devices in (1, DEVICES))
    state = jax.device_get(one.first_state())
    SCORED.clear()
    assert_trees_agree(run_steps(several, state), run_steps(one, state))
    # The scorer gets the sampled and the greedy caption of each real row, in one call.
    assert [2 * (BATCH_SIZE - 3)] * 2 * (case == "caption scorer") == SCORED


@pytest.mark.parametrize("case", cases("clevr generator"))
def test_several_devices_give_what_one_does_random_draws_included(case, tmp_path, on_devices):
    on_devices(agree_with_one_device, case, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ocr joint", "resnet", "caption scorer", "csg self-training"])
def test_a_model_axis_changes_nothing_that_a_built_in_recipe_gives(case, tmp_path, on_devices):
    on_devices(agree_with_one_device, case, tmp_path, SHARDED | {"mesh.model": 2})


def agree_under_pmap(folder):
    reports = []
    for parallel in ("jit", "pmap"):
        job = build("clevr residual", folder, DEVICES, parallel=parallel, **ACCUMULATE)
        state = job.first_state()
        program = job.training_program()
        reports.append(program(state, job.devices.put_for_training(job.data.reader()(0)))[1])
    assert_trees_agree(*reports)


@pytest.mark.slow
def test_pmap_runs_the_same_step(tmp_path, on_devices):
    on_devices(agree_under_pmap, tmp_path)
