"""The real clients, on local files. conftest.py turns their networking and telemetry off."""

import importlib.util
import json
import threading

import pytest

import jtrain
from jtrain.reporting import trackers
from tests.support import rows, toy


def losses(folder):
    return [(row["step"], row["loss"]) for row in rows(folder, "train")]


def test_mlflow_gets_the_earlier_rows_and_continues_its_entry(tmp_path, monkeypatch, messages):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    for steps, log_to in ((4, None), (8, "mlflow"), (12, "mlflow")):
        jtrain.train(toy(steps=steps, log_to=log_to), tmp_path / "mine")
    client = mlflow.MlflowClient()
    (entry,) = client.search_runs([client.get_experiment_by_name("jtrain").experiment_id])
    history = client.get_metric_history(entry.info.run_id, "train/loss")
    assert sorted((x.step, x.value) for x in history) == losses(tmp_path / "mine")
    assert (entry.info.run_name, entry.info.status) == ("mine", "FINISHED") and "has failed" not in messages.text
    assert (entry.data.params["steps"], entry.data.tags["steps"]) == ("8", "12")

    odd = trackers._Mlflow(None, "odd", {})
    odd.log(1, {"valid/auroc:Mass (left)": 0.5})
    assert [*client.get_run(odd.id).data.metrics.values()] == [0.5]


def wandb_records(file):
    """Read an offline run, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, message = file.read_bytes(), 7, b""
    while position < len(content):
        if (left := 32768 - position % 32768) < 7:
            position += left
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        message, position = message + content[position + 7 : position + 7 + length], position + 7 + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield Record.FromString(message)
            message = b""


def test_wandb_gets_the_config_and_rows_under_one_id(tmp_path, monkeypatch, messages):
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for steps in (4, 8):
        jtrain.train(toy(steps=steps, log_to=["wandb"]), tmp_path / "mine")
    wandb.teardown()
    records = [x for file in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for x in wandb_records(file)]
    assert len({x.run.run_id for x in records if x.HasField("run")}) == 1 and "has failed" not in messages.text
    logged = [{y.key or y.nested_key[0]: json.loads(y.value_json) for y in x.history.item} for x in records]
    assert [(x["step"], x["train/loss"]) for x in logged if "train/loss" in x] == losses(tmp_path / "mine")
    assert [y.value_json for x in records for y in x.config.update if y.key == "steps"] == ["4", "8"]


def test_a_tracker_that_fails_or_hangs_does_not_end_the_training(tmp_path, monkeypatch, messages):
    import mlflow  # noqa: F401

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense:")
    monkeypatch.setitem(trackers._CLIENTS, "wandb", lambda *_: threading.Event().wait())
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 5)
    assert jtrain.train(toy(log_to="['wandb', 'mlflow']"), tmp_path).step == 12
    assert messages.text.count("Logging to mlflow has failed") == 1 and "wandb has not answered" in messages.text


def test_a_missing_client_is_named_before_anything_is_written(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "wandb" and find(name, *rest))
    with pytest.raises(jtrain.InputError, match="pip install 'wandb"):
        jtrain.train(toy(log_to="wandb"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
