"""The real clients, on local files. conftest.py turns their networking and telemetry off."""

import importlib.util
import json
import threading
from unittest import mock

import pytest

import jtrain
from jtrain.reporting import tracker_clients, trackers
from jtrain.storage.run_folder import RunFolder
from tests.support import rows, toy


def losses(folder):
    return [(row["step"], row["loss"]) for row in rows(folder, "train")]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return tmp_path_factory.mktemp("mlflow") / "mlflow.db"


@pytest.fixture
def client(database, tmp_path, monkeypatch):
    """An MLflow client. The tests share a database, which takes seconds to create, and each has its own experiment."""
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database}")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    return mlflow.MlflowClient()


def row(step, **values):
    return {"step": step, "split": "train", "loss": float(step)} | values


def send(folder, earlier, later, name="mlflow"):
    """Log as a run does that resumes after the `earlier` rows, and return its entry's id."""
    with trackers.open_tracker(name, RunFolder(folder), {"steps": 9}, earlier, is_resumed=bool(earlier)) as add:
        for item in later:
            add(item)
    return json.loads((folder / f"{name}-run.json").read_text())["id"]


def logged_steps(client, entry):
    return sorted(x.step for x in client.get_metric_history(entry, "train/loss"))


def test_mlflow_gets_the_earlier_rows_and_continues_its_entry(client, tmp_path, monkeypatch, messages):
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    for steps, log_to in ((4, None), (8, "mlflow"), (12, "mlflow")):
        jtrain.train(toy(steps=steps, log_to=log_to), tmp_path / "mine")
    (entry,) = client.search_runs([client.get_experiment_by_name("jtrain").experiment_id])
    history = client.get_metric_history(entry.info.run_id, "train/loss")
    assert sorted((x.step, x.value) for x in history) == losses(tmp_path / "mine")
    assert (entry.info.run_name, entry.info.status) == ("mine", "FINISHED") and "has failed" not in messages.text
    assert (entry.data.params["steps"], entry.data.tags["steps"]) == ("8", "12")


@pytest.mark.parametrize("loss", ["entry", "experiment", "unknown id"])
def test_a_deleted_entry_is_replaced_by_one_with_all_the_rows(loss, client, tmp_path, messages):
    first = send(tmp_path, [], [row(1), row(2)])
    if loss == "entry":
        client.delete_run(first)
    elif loss == "experiment":
        client.delete_experiment(client.get_run(first).info.experiment_id)
    else:
        (tmp_path / "mlflow-run.json").write_text(json.dumps({"id": "0" * 32}))
    second = send(tmp_path, [row(1), row(2)], [row(3)])
    assert second != first and logged_steps(client, second) == [1, 2, 3] and "has failed" not in messages.text
    assert client.get_run(second).data.params == {"steps": "9"}


def test_an_entry_that_is_deleted_during_the_run_is_replaced(client, tmp_path, monkeypatch):
    log = tracker_clients.Mlflow.log

    def delete_once(self, step, values):
        if step == 2:
            monkeypatch.setattr(tracker_clients.Mlflow, "log", log)
            client.delete_run(json.loads((tmp_path / "mlflow-run.json").read_text())["id"])
        log(self, step, values)

    monkeypatch.setattr(tracker_clients.Mlflow, "log", delete_once)
    assert logged_steps(client, send(tmp_path, [], [row(1), row(2), row(3)])) == [1, 2, 3]


def test_a_failure_at_the_start_is_made_good_during_the_run(client, tmp_path, monkeypatch, messages):
    open_entry, log, has_logged = tracker_clients.Mlflow.open, tracker_clients.Mlflow.log, threading.Event()

    def fail_once(self, entry):
        monkeypatch.setattr(tracker_clients.Mlflow, "open", open_entry)
        raise ConnectionError("down")

    def log_and_tell(*arguments):
        log(*arguments)
        has_logged.set()

    monkeypatch.setattr(trackers, "_SECONDS_TO_RETRY", 0)
    monkeypatch.setattr(tracker_clients.Mlflow, "open", fail_once)
    monkeypatch.setattr(tracker_clients.Mlflow, "log", log_and_tell)
    with trackers.open_tracker("mlflow", RunFolder(tmp_path), {}, [], is_resumed=False) as add:
        add(row(1))
        assert has_logged.wait(60)
    assert messages.text.count("has failed: down") == 1


def test_a_resume_sends_the_rows_that_an_outage_has_lost_and_no_others(client, tmp_path):
    entry = send(tmp_path, [], [row(1)])
    with mock.patch.object(tracker_clients.Mlflow, "log", side_effect=ConnectionError):
        send(tmp_path, [row(1)], [row(2), row(3)])
    assert send(tmp_path, [row(1), row(2), row(3)], [row(4)]) == entry and logged_steps(client, entry) == [1, 2, 3, 4]


def test_a_row_that_is_refused_does_not_hold_up_the_rest(client, tmp_path, messages):
    assert logged_steps(client, send(tmp_path, [], [row(1, note="text"), row(2)])) == [2]
    assert "refuses the row of step 1" in messages.text


def test_every_name_is_a_metric_of_its_own_and_the_same_after_a_resume(client, tmp_path):
    names = ["C++", "C##", "n/a/", "n//a", "..", "auroc/./x", "Mass: (left)", "x" * 300, "x" * 301]
    first = row(1, **dict.fromkeys(names, 0.0) | {"C++": None})
    send(tmp_path, [], [first])
    entry = send(tmp_path, [first], [row(2, **{name: 10.0 + names.index(name) for name in names[::-1]})])
    metrics = client.get_run(entry).data.metrics
    assert sorted(metrics.values()) == [2, *range(10, 19)]
    assert (metrics["train/C__"], metrics["train/C__-2"], metrics["train/n/a"]) == (10, 11, 12)


def test_an_experiment_may_be_named_by_its_id(client, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment := client.create_experiment("by id"))
    assert client.get_run(send(tmp_path, [], [row(1)])).info.experiment_id == experiment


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


def test_wandb_replaces_a_deleted_entry_but_not_one_that_it_cannot_reach(tmp_path, monkeypatch):
    import wandb

    def start(cause):
        run = mock.Mock(id="new")

        def init(id, **_):
            if id:
                raise wandb.errors.CommError(cause)
            return run

        monkeypatch.setattr(wandb, "init", init)
        return send(tmp_path, [row(1)], [row(2)], "wandb"), run.log.call_count

    (tmp_path / "wandb-run.json").write_text('{"id": "old"}')
    assert start("Run initialization has timed out") == ("old", 0)
    assert start("run old was previously created and deleted; try a new run id") == ("new", 2)


def test_a_missing_login_is_named_before_anything_is_written(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setattr(wandb, "login", mock.Mock(side_effect=wandb.errors.UsageError("No API key configured.")))
    with pytest.raises(jtrain.InputError, match="Run `wandb login`"):
        jtrain.train(toy(log_to="wandb"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_tracker_that_fails_or_hangs_does_not_end_the_training(tmp_path, monkeypatch, messages):
    import mlflow  # noqa: F401

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense:")
    monkeypatch.setattr(tracker_clients.Wandb, "log_in", lambda: None)
    monkeypatch.setattr(tracker_clients.Wandb, "open", lambda *_: threading.Event().wait())
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 5)
    assert jtrain.train(toy(log_to="['wandb', 'mlflow']"), tmp_path).step == 12
    assert messages.text.count("Logging to mlflow has failed") == 1 and "wandb has not answered" in messages.text


def test_a_missing_client_is_named_before_anything_is_written(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "wandb" and find(name, *rest))
    with pytest.raises(jtrain.InputError, match="pip install 'wandb"):
        jtrain.train(toy(log_to="wandb"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
