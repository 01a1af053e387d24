"""Whole runs of the toy recipe, in this process."""

import contextlib
import io
import re
import shutil
import sys

import numpy as np
import pytest

import jtrain
from jtrain.reporting.console import Progress
from tests.support import assert_same_bits, latest_weights, rows, saved_steps, toy

SCRIPTED = {"eval_every": 2, "checkpoint__metric": "scripted"}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy") / "run"
    jtrain.train(toy(steps=8, checkpoint__keep=2, toy__scores=[1, 9, 5, 2], **SCRIPTED), folder)
    return folder


def test_putting_batches_ahead_as_on_an_accelerator_changes_no_bit(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("jtrain.runtime.devices.Devices.puts_ahead", True)
    jtrain.train(toy(steps=8, checkpoint__keep=2, toy__scores=[1, 9, 5, 2], **SCRIPTED), tmp_path)
    assert_same_bits(latest_weights(tmp_path), latest_weights(finished))


def test_training_lowers_the_loss_and_fills_the_folder(tmp_path, messages):
    run = jtrain.train(toy(epochs=30, eval_every=60, log_every=50), tmp_path)
    assert [row["step"] for row in rows(tmp_path, "train")] == [50, 100, 150, 180]
    assert rows(tmp_path, "train")[-1]["epoch"] == 30
    assert rows(tmp_path, "train")[-1]["loss"] < rows(tmp_path, "train")[0]["loss"] * 0.8
    assert run.evaluate()["loss"] == min(row["loss"] for row in rows(tmp_path, "valid"))
    assert {"config.json", "train.log", "tensorboard", "report.html"} <= {path.name for path in tmp_path.iterdir()}
    for text in (messages.text, (tmp_path / "train.log").read_text()):
        assert all(
            part in text for part in ("Devices:", "49 parameters", "40 training examples", "30.0 epochs", "data wait")
        )
    assert messages.text.count("Compiled training shape") == messages.text.count("Compiling training shape") == 2


def test_the_bar_says_that_it_is_compiling(monkeypatch, messages):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    monkeypatch.setattr(terminal, "isatty", lambda: True, raising=False)
    with contextlib.closing(Progress(0, 9)) as progress:
        progress.announce("Compiling training shape 1")
        assert re.search(r"0/9 .* Compiling training shape 1", terminal.getvalue().rpartition("\r")[2])


def test_the_best_and_the_latest_are_kept(finished):
    assert saved_steps(finished) == [4, 6, 8]
    assert (jtrain.load(finished).step, jtrain.load(finished, checkpoint="latest").step) == (4, 8)


def test_neither_a_nan_metric_nor_a_restart_evicts_the_best(tmp_path):
    keys = SCRIPTED | {"toy__scores": [9, 8, "nan", 3, "nan", 1, 2], "checkpoint__keep": 2, "checkpoint__every": 1}
    jtrain.train(toy(steps=6, **keys), tmp_path)
    assert saved_steps(tmp_path) == [2, 4, 6]
    jtrain.train(toy(steps=14, **keys), tmp_path)
    assert saved_steps(tmp_path) == [2, 4, 14]
    assert rows(tmp_path, "valid")[2]["scripted"] is None


def test_without_validation_the_latest_few_are_kept(tmp_path):
    run = jtrain.train(toy(steps=7, checkpoint__every=2, toy__validate=False), tmp_path)
    assert (saved_steps(tmp_path), run.step) == ([4, 6, 7], 7)
    with pytest.raises(jtrain.InputError, match="no validation data"):
        run.evaluate()


def test_weights_that_give_nan_do_not_replace_the_only_good_checkpoint(tmp_path):
    keys = {"toy__validate": False, "checkpoint__keep": 1, "checkpoint__every": 2}
    run = jtrain.train(toy(steps=7, toy__nan_steps=[5, 6, 7], **keys), tmp_path)
    assert (saved_steps(tmp_path), run.step) == ([4, 7], 4)


def test_a_validation_loss_of_nan_does_not_stop_the_saves(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.toy.Toy.score", lambda *_: {"loss": float("nan")})
    jtrain.train(toy(steps=6, eval_every=2, checkpoint__every=2), tmp_path)
    assert saved_steps(tmp_path) == [2, 4, 6]


@pytest.mark.slow
def test_raising_steps_continues_a_moved_run_to_the_same_bits(tmp_path, messages):
    keys = {"toy__dropout": 0.2, "toy__noise": 0.1, "toy__norm": True, "toy__scores": [1], "toy__round_steps": 9}
    keys |= {"eval_every": 2, "plateau__metric": "scripted", "plateau__patience": 1, "optimizer__accumulate": 2}
    jtrain.train(toy(steps=12, **keys), tmp_path / "whole")
    jtrain.train(toy(steps=5, **keys), tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    jtrain.train(toy(steps=12, **keys), tmp_path / "moved")
    assert "Resuming from step 5" in messages.text and "from 5 to 12 steps" in messages.text
    assert_same_bits(latest_weights(tmp_path / "moved"), latest_weights(tmp_path / "whole"))


def test_plateau_lowers_the_rate_and_early_stopping_ends_the_run(tmp_path, messages):
    keys = {"plateau__metric": "scripted", "plateau__patience": 1, "plateau__factor": 0.5}
    keys |= {"early_stopping__metric": "scripted", "early_stopping__patience": 3, "toy__scores": [1, 5, 4]}
    config = toy(steps=100, **keys, **SCRIPTED)
    assert jtrain.train(config, tmp_path).step == 4
    assert [row["learning_rate"] for row in rows(tmp_path, "train")] == pytest.approx([0.01] * 4 + [0.005])
    assert "Stopped early at step 10" in messages.text
    jtrain.train(config, tmp_path)
    assert saved_steps(tmp_path)[-1] == 10


def test_a_run_says_when_it_was_still_improving(tmp_path, messages):
    jtrain.train(toy(steps=4, toy__scores=[2, 1, 3], **SCRIPTED), tmp_path)
    assert "still improving" not in messages.text
    jtrain.train(toy(steps=6, toy__scores=[2, 1, 3], **SCRIPTED), tmp_path)
    assert "scripted was still improving" in messages.text


def test_each_round_refreshes_every_example_and_restarts_the_schedule(tmp_path):
    jtrain.train(toy(steps=10, log_every=1, toy__round_steps=4, optimizer__schedule="linear"), tmp_path)
    assert latest_weights(tmp_path)["own/refreshed"].tolist() == [3] * 40
    rates = [row["learning_rate"] for row in rows(tmp_path, "train")]
    assert rates == pytest.approx(([0.01, 0.0075, 0.005, 0.0025] * 3)[:10])


def test_fine_tuning_cannot_end_worse_than_it_began(finished, tmp_path):
    run = jtrain.train(toy(init_from=finished, steps=2, optimizer__learning_rate=50), tmp_path)
    assert run.step == 0
    assert_same_bits(run.weights(), jtrain.load(finished).weights())


def test_a_fine_tuning_run_resumes_after_its_start_has_moved(finished, tmp_path):
    jtrain.train(toy(init_from=finished, steps=1), tmp_path)
    jtrain.train(toy(init_from=tmp_path / "elsewhere" / finished.name, steps=2), tmp_path)
    assert saved_steps(tmp_path)[-1] == 2
    with pytest.raises(jtrain.InputError, match="init_from: was"):
        jtrain.train(toy(init_from="another", steps=3), tmp_path)


def test_a_warm_start_says_what_it_left(finished, tmp_path, messages):
    run = jtrain.train(toy(init_from=finished, steps=0, toy__hidden=3, partial_start=True), tmp_path)
    assert "params/body/kernel" in messages.text
    assert np.array_equal(run.weights()["params/head/bias"], jtrain.load(finished).weights()["params/head/bias"])


def test_an_export_predicts_as_its_run_does(finished, tmp_path):
    run = jtrain.load(finished)
    run.export(tmp_path / "export")
    assert jtrain.load(tmp_path / "export").predict([0.5, -1]) == run.predict([0.5, -1])
    with pytest.raises(jtrain.InputError, match="init_from"):
        jtrain.train(toy(), tmp_path / "export")
    for taken in (finished, tmp_path / "export"):
        with pytest.raises(jtrain.InputError, match="already holds another model"):
            jtrain.load(finished, checkpoint="latest").export(taken)


def test_a_config_that_no_longer_fits_is_refused_and_changes_nothing(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "run")
    config = jtrain.get_config(jtrain.load(folder).config, {"seed": 1, "toy.hidden": 9, "log_every": 7})
    with pytest.raises(
        jtrain.InputError, match=r"(?s)seed: was 0, now 1.*toy.hidden: was 8, now 9.*--workdir"
    ) as error:
        jtrain.train(config, folder)
    assert "log_every" not in str(error.value)
    assert (folder / "config.json").read_text() == (finished / "config.json").read_text()
    with pytest.raises(jtrain.InputError, match=r"toy\.hidden was fixed"):
        jtrain.load(folder, overrides={"toy.hidden": 9})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", '{"model_type": "bert"}', "not written by jtrain"),
        ("metrics.jsonl", '{"epoch": 1}', "did not write"),
        ("config.json", '{"format_version": 99, "config": {}, "assets": [], "data": {}}', "Upgrade jtrain"),
    ],
)
def test_another_programs_files_are_left_alone(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(jtrain.InputError, match=message):
        jtrain.train(toy(), tmp_path)
    assert (tmp_path / name).read_text() == content
