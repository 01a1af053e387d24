"""Folders written in format version 1. They must open unchanged in every later jtrain: never write them again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jtrain
from tests.support import rows, saved_steps

VERSION_1 = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "copy"))


@pytest.mark.parametrize("folder", ["run", "export"])
def test_it_still_predicts_the_same(folder):
    expected = [json.loads(line) for line in Path("predictions.jsonl").read_text("utf-8").splitlines()]
    actual = jtrain.load(folder).predict("img")
    assert [row["text"] for row in actual] == [row["text"] for row in expected] == ["Việt", "12", "ab"]
    assert [row["confidence"] for row in actual] == pytest.approx([row["confidence"] for row in expected], abs=1e-4)


def test_the_run_still_resumes_on_its_pack_with_its_optimiser_state():
    saved = jtrain.load("run")
    assert saved.evaluate()["exact"] == 1
    keys = {"data.train": "tfds:pack:train", "data.valid": "tfds:pack:valid", "steps": saved.step + 5}
    jtrain.train(jtrain.get_config(saved.config, keys), "run")
    assert saved_steps(Path("run"))[-1] == saved.step + 5
    assert rows(Path("run"))[:-2] == rows(VERSION_1 / "run")
    # What the same five steps gave when the run was written. A fresh optimiser would move the weights elsewhere.
    resumed = jtrain.load("run", checkpoint="latest").weights()["params/output/bias"]
    np.testing.assert_allclose(resumed, json.loads(Path("resumed_bias.json").read_text()), atol=1e-4)
