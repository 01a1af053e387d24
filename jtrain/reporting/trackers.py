"""Sending a run's config and metrics to Weights & Biases and MLflow.

Each client runs on a thread of its own, so that a server that is slow or down neither delays nor ends the training.
"""

import abc
import contextlib
import importlib.util
import json
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from jtrain.errors import InputError, name_extra
from jtrain.reporting.logs import Row
from jtrain.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 60

Status = Literal["FINISHED", "FAILED", "KILLED"]


class _Client(abc.ABC):
    """One run's entry in a tracker. `id` finds it again."""

    id: str

    @abc.abstractmethod
    def __init__(self, entry: str | None, name: str, config: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    @abc.abstractmethod
    def finish(self, status: Status) -> None: ...


class _Wandb(_Client):
    def __init__(self, entry: str | None, name: str, config: Mapping[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            id=entry,
            resume="allow",
            name=os.environ.get("WANDB_NAME", name),
            project=os.environ.get("WANDB_PROJECT", "jtrain"),
            reinit="create_new",  # The user's program may have a run of its own.
            settings=wandb.Settings(console="off"),
        )
        self.id = self._run.id
        self._run.config.update(dict(config), allow_val_change=True)
        # Its own step may only rise, and a resumed run goes back to its last checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def finish(self, status: Status) -> None:
        self._run.finish(exit_code=int(status != "FINISHED"))


class _Mlflow(_Client):
    def __init__(self, entry: str | None, name: str, config: Mapping[str, Any]) -> None:
        import mlflow.entities

        self._client = client = mlflow.MlflowClient()
        if entry is None:
            title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "jtrain")
            found = client.get_experiment_by_name(title)
            experiment = found.experiment_id if found else client.create_experiment(title)
            entry = client.create_run(experiment, run_name=name).info.run_id
        self.id = entry
        client.update_run(entry, "RUNNING")
        # A parameter cannot be changed, so a key that differs on resume becomes a tag.
        logged, texts = client.get_run(entry).data.params, {_mlflow_name(key): str(x) for key, x in config.items()}
        new = [mlflow.entities.Param(key, text) for key, text in texts.items() if key not in logged]
        changed = [mlflow.entities.RunTag(key, text) for key, text in texts.items() if logged.get(key, text) != text]
        client.log_batch(entry, params=new, tags=changed)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self.id, [Metric(_mlflow_name(name), x, now, step) for name, x in values.items()])

    def finish(self, status: Status) -> None:
        self._client.set_terminated(self.id, status)


def _mlflow_name(name: str) -> str:
    """A metric may be named after a user's class, and MLflow allows few characters."""
    return re.sub(r"[^\w ./-]", "_", name)


_CLIENTS: dict[str, type[_Client]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def installed_trackers(log_to: str | Sequence[str] | None) -> list[str]:
    """Return the trackers that the key `log_to` names, or raise `InputError` if one's client is missing."""
    names = [log_to] if isinstance(log_to, str) else [*dict.fromkeys(log_to or ())]
    for name in names:
        if not importlib.util.find_spec(name):
            raise InputError(f"log_to={name} needs {name_extra(name)}")
    return names


@contextlib.contextmanager
def open_tracker(
    name: str, folder: RunFolder, config: Mapping[str, Any], earlier_rows: Sequence[Row], is_resumed: bool
) -> Iterator[Callable[[Row], None]]:
    """Provide a function that sends a row. A resumed run continues its entry, and a new entry gets the earlier rows."""
    # The queue holds rows, and last of all how the run has ended.
    waiting, file, earlier_rows = queue.SimpleQueue[Row | Status](), f"{name}-run.json", [*earlier_rows]
    faults: list[Exception] = []

    @contextlib.contextmanager
    def warning_once() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not faults:
                logger.warning("Logging to %s has failed: %s. Training goes on, with metrics.jsonl.", name, error)
            faults.append(error)

    def send(client: _Client, row: Row) -> None:
        values = {
            f"{row['split']}/{key}": x for key, x in row.items() if key not in ("step", "split") and x is not None
        }
        with warning_once():
            client.log(row["step"], values)

    @warning_once()
    def work() -> None:
        is_known = is_resumed and (folder.path / file).exists()
        entry = json.loads((folder.path / file).read_bytes())["id"] if is_known else None
        client = _CLIENTS[name](entry, folder.path.name, config)
        folder.write(file, json.dumps({"id": client.id}).encode())
        for row in () if is_known else earlier_rows:
            send(client, row)
        while isinstance(item := waiting.get(), dict):
            send(client, item)
        client.finish(item)

    (thread := threading.Thread(target=work, name=name, daemon=True)).start()
    status: Status = "KILLED"
    try:
        yield waiting.put
        status = "FINISHED"
    except Exception:
        status = "FAILED"
        raise
    finally:
        waiting.put(status)
        thread.join(_SECONDS_TO_FINISH)
        if thread.is_alive():
            logger.warning("%s has not answered in %d seconds, and may lack some rows.", name, _SECONDS_TO_FINISH)
