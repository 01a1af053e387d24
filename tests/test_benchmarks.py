"""What the benchmarks compute and write. Nothing here is timed."""

import json
import pkgutil

import jax
import pytest
from PIL import Image

from benchmarks import accelerator, measures, page
from benchmarks.catalogue import BENCHMARKS
from benchmarks.options import Options
from benchmarks.short_runs import GROUPS
from jtrain.config.loading import get_config
from jtrain.contract.registry import built_in_recipes
from jtrain.training.job import Job
from jtrain.training.steps import train_step


def test_the_ratio_is_the_peers_median_over_ours():
    result = measures.summarise({"ours": [2, 1, 90], "peer": [3, 5, 4], "compiled": [1, 1, 1]})
    assert (result["ratio"], result["compiled_ratio"], result["ours_range"]) == (2, 0.5, [1, 90])
    assert measures.summarise({"ours": [1]})["ratio"] is None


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
    monkeypatch.setattr(f"benchmarks.{function.partition(':')[0]}.time_updates", trace)
    assert pkgutil.resolve_name(f"benchmarks.{function}")(Options(), *arguments)["norm"] == ()


def test_the_accelerator_command_trains_every_recipe_and_checks_each_originals_parity(tmp_path):
    assert {get_config(name).recipe for group in GROUPS.values() for name in group} == set(built_in_recipes())
    checked = {name.removeprefix("parity/") for name in accelerator.list_parts(tmp_path) if name.startswith("parity")}
    assert checked == set(built_in_recipes()) - {"mlp"}


@pytest.mark.parametrize(
    ("code", "limit", "outcome"),
    [("pass", 60, "passed"), ("raise SystemExit(1)", 60, "failed"), ("import signal; signal.pause()", 0, "too slow")],
)
def test_a_part_reports_how_it_ended(code, limit, outcome, tmp_path):
    assert accelerator.run_part(["-c", code], tmp_path / "log", limit) == outcome
