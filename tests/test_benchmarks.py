"""What the benchmarks compute and write. Nothing here is timed."""

import fcntl
import json
import pkgutil

import jax
import numpy as np
import pytest
from PIL import Image

from benchmarks import accelerator, cpu_kernels, csg_baseline
from benchmarks.short_runs import GROUPS
from benchmarks.speed import input_files, input_speed, ocr_page_speed, page
from benchmarks.speed.catalogue import BENCHMARKS
from benchmarks.support import cpu_time, exclusive, measures
from benchmarks.support.options import Options
from benchmarks.support.parts import Part, run_part
from benchmarks.support.spans import covered_seconds
from benchmarks.survey import table
from benchmarks.survey.calls import Timing, survey
from jtrain.config.loading import get_config
from jtrain.contract.registry import built_in_recipes
from jtrain.recipes.csg import language, renderer
from jtrain.training.job import Job
from jtrain.training.steps import train_step


def test_the_ratio_is_the_peers_median_over_ours():
    result = measures.summarise({"ours": [2, 1, 90], "peer": [3, 5, 4], "compiled": [1, 1, 1]})
    assert (result["ratio"], result["compiled_ratio"], result["ours_range"]) == (2, 0.5, [1, 90])
    assert measures.summarise({"ours": [1]})["ratio"] is None


def test_words_count_in_any_order_and_a_surplus_counts_as_wrong():
    assert ocr_page_speed.word_accuracy(["a b b", "c"], ["B\na", "c d e"]) == 3 / 6


def test_the_sides_take_turns(monkeypatch):
    monkeypatch.setattr(measures.time, "sleep", lambda _: None)
    order = []
    measures.time_in_turns({side: lambda side=side: order.append(side) for side in "ab"}, 2)
    assert order == [*"abab"]


def test_a_page_keeps_its_text_and_the_rows_that_were_not_run_again(tmp_path):
    def record(name, peer):
        page.update_page(file, {"name": name} | measures.summarise({"ours": [1], "peer": [peer]}), ["a", "b"])

    (file := tmp_path / "page.md").write_text(f"Before\n\n{page.HEADER}\n\nAfter\n")
    record("b", 2)
    record("a", 3)
    record("a", 0.5)
    lines = file.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("Before", "After")
    assert [(line.split(" | ")[0], line.split(" | ")[3]) for line in lines[4:-2]] == [
        ("| `a`", "0.50"),
        ("| `b`", "2.00"),
    ]
    assert Image.open(tmp_path / "page.png").width > 400


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(name for name in BENCHMARKS if name.endswith("_train")), "clevr_engine"])
def test_a_benchmarks_keys_and_batch_still_fit_its_recipe(name, monkeypatch):
    def trace(config, batch, other, options, rounds):
        json.dumps(other.settings)
        job = Job(config)
        _, report = jax.eval_shape(train_step, job.templates, batch)
        return {"norm": report.gradient_norm.shape}

    function, *arguments = BENCHMARKS[name]
    monkeypatch.setattr(f"benchmarks.speed.{function.partition(':')[0]}.time_updates", trace)
    assert pkgutil.resolve_name(f"benchmarks.speed.{function}")(Options(), *arguments)["norm"] == ()


def test_an_examples_cost_is_cpu_time_over_the_examples_of_whole_batches(monkeypatch):
    monkeypatch.setattr(cpu_time.time, "process_time", iter([10, 10.5, 11.5]).__next__)
    assert cpu_time.seconds_per_example(iter([4, 2, 100]), 1) == 1.5 / 6


def test_input_reports_every_config_and_the_worst_ratio(monkeypatch, tmp_path):
    def measure(name, options):
        peer = {"chexpert": [8], "ocr_print": [3]}.get(name)
        rates = {"examples_per_cpu_second": 1500} | ({"peer_examples_per_cpu_second": 9} if peer else {})
        return measures.summarise({"ours": [2]} | ({"peer": peer} if peer else {})) | rates | {"inputs": "some"}

    monkeypatch.setattr(input_speed, "measure", measure)
    result = {"name": "input"} | input_speed.run(Options())
    assert result["ratio"] == 1.5 and result["examples_per_cpu_second"] == dict.fromkeys(input_speed.CONFIGS, 1500)
    for _ in range(2):
        page.update_page(file := tmp_path / "page.md", json.loads(json.dumps(result)), ["input"])
    rows = [line for line in file.read_text().splitlines() if line.startswith("| `")]
    assert len(rows) == 1 + len(input_speed.CONFIGS)
    assert {"| `chexpert` | some | 1,500 | 9 | 4.00 |", "| `ocr` | some | 1,500 |  |  |"} < set(rows)
    assert "benchmark/float32/input" in accelerator.list_parts(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", input_speed.CONFIGS)
def test_input_runs_offline_on_generated_files_and_leaves_nothing_behind(name, monkeypatch, tmp_path):
    monkeypatch.delenv("JTRAIN_DATA", raising=False)
    monkeypatch.setenv("JTRAIN_CACHE", str(tmp_path))
    monkeypatch.setattr(input_files, "COUNTS", dict.fromkeys(input_files.COUNTS, 3))
    monkeypatch.setattr(input_speed, "CPU_SECONDS_A_ROUND", 0.01)
    result = input_speed.measure(name, Options(offline=True))
    assert result["examples_per_cpu_second"] > 0 and "generated" in result["inputs"] and not [*tmp_path.iterdir()]
    # These two peers need only what the tests do.
    assert result["ratio"] or name not in ("clevr_engine_full", "caption_clotho")


def test_input_takes_real_lines_where_there_are_some(real_data, tmp_path):
    inputs = input_files.handwriting(tmp_path, get_config("ocr_handwriting"))
    assert "real lines" in inputs.description and inputs.keys["data.train"].is_file()


def test_the_accelerator_command_trains_every_recipe_and_checks_each_originals_parity(tmp_path):
    assert {get_config(name).recipe for group in GROUPS.values() for name in group} == set(built_in_recipes())
    *parity, main_job, beside_pytorch = list(accelerator.list_parts(tmp_path))[:8]
    assert set(parity) == {f"parity/{name}" for name in built_in_recipes() if name != "mlp"}
    assert (main_job, beside_pytorch) == ("main/ocr", "benchmark/float32/ocr_train")


@pytest.mark.parametrize(
    ("code", "limit", "outcome"),
    [("pass", 60, "passed"), ("raise SystemExit(1)", 60, "failed"), ("import signal; signal.pause()", 0, "too slow")],
)
def test_a_part_reports_how_it_ended(code, limit, outcome, tmp_path):
    assert run_part(Part(["-c", code], "check"), tmp_path / "log", limit)["outcome"] == outcome


def test_each_parts_results_and_reasons_are_in_one_file_before_the_next_begins(tmp_path):
    file = tmp_path / "results.jsonl"
    lost_peer = "ModuleNotFoundError: No module named 'imgaug.a'\nThe peer loaders has failed, as it says above."
    count_rows = f"import json; print(json.dumps({{'rows': len(open({str(file)!r}).readlines())}}))"
    parts = {
        "a": Part(["-c", "raise SystemExit(1)"], "check", needs=("json", "an_absent_package")),
        "b": Part(["-c", f"print({lost_peer!r})"], "benchmark"),
        "c": Part(["-c", count_rows], "run"),
    }
    assert accelerator.run_parts(parts, tmp_path, 60, None) == ["skipped", "passed", "passed"]
    first, second, third = map(json.loads, file.read_text().splitlines())
    assert first["skipped"] == ["an_absent_package is not installed"]
    assert second["skipped"] == ["The peer loaders has failed, for want of imgaug"]
    assert third["results"] == [{"rows": 2}]


def test_the_pruned_search_for_the_nearest_shape_equals_brute_force():
    primitives = language.instructions()[np.random.default_rng(0).integers(language.PRIMITIVES, size=420)]
    solids = np.asarray(renderer.render_primitives(primitives, 32))
    voxels = renderer.unpack(solids).reshape(len(solids), -1).astype(np.float32)
    shared, volumes = voxels[:20] @ voxels[20:].T, voxels.sum(1)
    expected = (shared / (volumes[:20, None] + volumes[20:] - shared)).max(1)
    np.testing.assert_allclose(csg_baseline.nearest_iou(solids[:20], solids[20:]), expected, 1e-6)


def test_a_benchmark_is_timed_only_while_no_other_prepares(monkeypatch, tmp_path):
    def can_lock(kind):
        with open(tmp_path / "lock") as other:
            try:
                fcntl.flock(other, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True

    monkeypatch.setenv(exclusive.LOCK_VARIABLE, str(tmp_path / "lock"))
    monkeypatch.setattr(measures.time, "sleep", lambda _: None)
    exclusive.share()
    while_timed = []
    measures.time_in_turns({"ours": lambda: while_timed.append(can_lock(fcntl.LOCK_SH))}, 1)
    assert while_timed == [False]
    assert can_lock(fcntl.LOCK_SH) and not can_lock(fcntl.LOCK_EX)


def test_overlapping_spans_count_once():
    assert covered_seconds([(5, 6), (1, 3), (2, 4), (2.5, 3)]) == 4


def test_a_row_of_the_survey_has_both_sizes_and_the_larger_ones_memory():
    small, large = Timing("load", 2, 1, 0.5, 10**8, 10**7), Timing("load", 20, 10.04, 5, 2 * 10**9, 10**9)
    row = table.format_row("ocr", "load", {"small": small, "large": large})
    assert row == "| ocr | `load` | 2.0 | 1.0 | 0.50 | 20.0 | 10.0 | 5.0 | 2.00 | 1.00 |"
    assert table.format_row("ocr", "load", {"small": small}).endswith("| 0.50 |  |  |  | 0.10 | 0.01 |")


@pytest.mark.slow
def test_the_survey_makes_every_call_of_a_recipe():
    calls = {timing.call for timing in survey("mlp", "small")}
    assert {"jtrain train", "jtrain check", "jtrain compare", "load", "Own loop", "Run.stream"} <= calls


@pytest.mark.slow
@pytest.mark.parametrize("name", cpu_kernels.CASES)
def test_a_kernel_is_timed_beside_an_operation_with_its_result(name):
    case = cpu_kernels.CASES[name]
    rng = np.random.default_rng(0)
    arguments = [(0.05 * rng.random(shape)).astype(case.dtype) for shape in case.shapes]
    ours, plain = (np.asarray(jax.jit(function)(*arguments), np.float32) for function in (case.ours, case.plain))
    np.testing.assert_allclose(ours, plain, atol=0.01 * np.abs(plain).max())
