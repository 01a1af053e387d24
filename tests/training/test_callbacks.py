"""Callbacks, and the code of docs/tools.md."""

import json
import re
from pathlib import Path

import optuna
import pytest

import jtrain
from jtrain.main import main
from tests.support import assert_same_bits, latest_weights, rows, saved_steps, toy
from tests.toy import Toy

CALLBACKS, SWEEP = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/tools.md").read_text(), re.S)
KEYS = {"eval_every": 4, "plateau__metric": "loss", "plateau__patience": 0, "plateau__threshold": 0.5}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    seen, folder = [], tmp_path_factory.mktemp("a<b>")
    # One empties its row, and one returns a number.
    run = jtrain.train(toy(**KEYS), folder, callbacks=[len, dict.clear, seen.append])
    return folder, run, seen


def test_callbacks_and_history_have_the_rows_of_the_file(whole, tmp_path):
    folder, run, seen = whole
    assert seen == run.history == jtrain.load(folder).history == rows(folder) and seen[-1]["step"] == 12
    run.export(tmp_path)
    assert jtrain.load(tmp_path).history == [] and str(tmp_path) in jtrain.load(tmp_path)._repr_html_()


def test_a_cell_shows_the_scores_and_a_curve_for_each_metric(whole):
    page = whole[1]._repr_html_()
    assert {"loss", "worst", "learning_rate"} <= set(re.findall(r"<figcaption>(.*?)<", page))
    assert f"step {whole[1].step}:" in page and "a&lt;b&gt;" in page


@pytest.mark.parametrize(("split", "step"), [("train", 6), ("valid", 8)])
def test_true_ends_the_run_scored_and_saved_and_it_resumes_exactly(split, step, whole, tmp_path):
    jtrain.train(toy(**KEYS), tmp_path, callbacks=[lambda row: (row["split"], row["step"]) == (split, step)])
    assert saved_steps(tmp_path)[-1] == rows(tmp_path, "valid")[-1]["step"] == rows(tmp_path)[-1]["step"] == step
    seen = []
    jtrain.train(toy(**KEYS), tmp_path, callbacks=[seen.append])
    assert seen[0]["step"] == step + 2
    assert_same_bits(latest_weights(tmp_path), latest_weights(whole[0]))


def test_an_error_comes_through_as_it_is_once_the_run_is_saved(tmp_path):
    with pytest.raises(KeyError, match="missing"):
        jtrain.train(toy(), tmp_path, callbacks=[lambda row: row["missing"]])
    assert saved_steps(tmp_path) == [2] and (tmp_path / "report.html").exists()
    with pytest.raises(jtrain.InputError, match="list of functions"):
        jtrain.train(toy(), tmp_path, callbacks=print)


def test_the_pages_callback_stops_early(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(CALLBACKS, names := {})
    assert names["run"].evaluate()["accuracy"] > 0.9 and names["run"].history[-1]["step"] < names["run"].config.epochs


def test_the_pages_sweep_prunes_and_its_runs_can_be_scored_on_one_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(SWEEP, names := {})
    study = names["study"]
    ends = {x.state: rows(Path(f"runs/sweep/{x.number}"))[-1]["step"] for x in study.trials}
    assert ends[optuna.trial.TrialState.PRUNED] < ends[optuna.trial.TrialState.COMPLETE] == 200

    best = jtrain.load(f"runs/sweep/{study.best_trial.number}")
    best.export("best")
    Path("wrong.csv").write_text("bit 0,bit 1,class\n0,0,different\n1,0,equal\n")
    runs, expected = ["runs/sweep/1", "best"], []
    for run in runs:
        capsys.readouterr()
        assert main(["eval", run, "--split=test", "--config.data.test=wrong.csv"]) == 0
        expected.append(json.loads(capsys.readouterr().out)["loss"])
    assert main(["compare", *runs, "--config.data.test=wrong.csv"]) == 0
    table = capsys.readouterr().out
    assert [*map(float, re.search(r"\| loss +\| (\S+) +\| (\S+)", table).groups())] == pytest.approx(expected, rel=1e-3)
    assert "different data" not in table and expected[1] > 2 * study.best_value


def test_a_class_stands_for_its_path_even_if_another_has_its_name(tmp_path):
    def make(value):
        class Local(Toy):
            def score(self, source, outputs):
                return {"worst": value}

        return Local

    first, second = jtrain.default_config(make(1.0)), toy(steps=0, recipe=make(2.0))
    first.steps = 0
    assert jtrain.train(first, tmp_path / "first").evaluate()["worst"] == 1
    jtrain.train(second, tmp_path / "second")
    assert jtrain.load(tmp_path / "second").evaluate()["worst"] == 2

    file = tmp_path / "second/config.json"
    file.write_text(file.read_text().replace(second.recipe, "__main__:Local"))
    with pytest.raises(jtrain.InputError, match="defined in a notebook"):
        jtrain.load(tmp_path / "second")
    assert jtrain.load(tmp_path / "second", overrides={"recipe": make(3.0)}).evaluate()["worst"] == 3
