"""What a run writes as it goes: metrics.jsonl, train.log and TensorBoard events."""

import contextlib
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from jtrain.runs.folder import RunFolder, json_line, write_whole, writing

Row = dict[str, Any]


class RunLogs:
    """Holds exactly the rows up to the step that the run starts from, and then those that it adds.

    Objects in a bucket cannot be appended to, so for a bucket the logs grow in `scratch` and `sync` uploads them.
    """

    def __init__(self, folder: RunFolder, scratch: Path, resumed_step: int | None) -> None:
        self._folder = folder
        self._local = Path(folder.path) if folder.is_local else scratch
        self._metrics_file = self._local / "metrics.jsonl"
        self.text_file = self._local / "train.log"
        self.tensorboard = self._local / "tensorboard"
        first_new_step = 0 if resumed_step is None else resumed_step + 1
        self.rows = [row for row in read_rows(folder) if row["step"] < first_new_step]
        earlier_text = folder.path / "train.log"
        write_whole(folder.path / "metrics.jsonl", self._as_text(self.rows))
        with writing(self._local):
            if not folder.is_local:
                self._metrics_file.write_bytes(self._as_text(self.rows))
                self.text_file.write_bytes(earlier_text.read_bytes() if earlier_text.exists() else b"")
            self.tensorboard.mkdir(exist_ok=True)
            # TensorBoard reads files in the order of their names.
            self._events = RecordWriter((self.tensorboard / f"events.out.tfevents.{time.time():.6f}").open("xb"))
            self._add_event(0, file_version="brain.Event:2")
            # This event makes TensorBoard forget what a killed run logged after its last checkpoint.
            self._add_event(first_new_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, split: str, values: Mapping[str, float]) -> None:
        row = {"step": step, "split": split, **values}
        self.rows.append(json.loads(json_line(row)))
        with writing(self._metrics_file), self._metrics_file.open("ab") as file:
            file.write(self._as_text([row]))
        with writing(self.tensorboard):
            scalars = [Summary.Value(tag=f"{split}/{name}", simple_value=value) for name, value in values.items()]
            self._add_event(step, summary=Summary(value=scalars))
            self._events.flush()

    def sync(self) -> None:
        """Make the logs durable. Called before each save, so that no checkpoint is ahead of its rows."""
        if self._folder.is_local:
            with writing(self._metrics_file), self._metrics_file.open("ab") as file:
                os.fsync(file.fileno())
            return
        for path in filter(Path.is_file, self._local.rglob("*")):
            write_whole(self._folder.path / path.relative_to(self._local).as_posix(), path.read_bytes())

    def close(self) -> None:
        with writing(self.tensorboard):
            self._events.close()
        self.sync()

    def _add_event(self, step: int, **content: Any) -> None:
        self._events.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    @staticmethod
    def _as_text(rows: list[Row]) -> bytes:
        return "".join(json_line(row) + "\n" for row in rows).encode()


@contextlib.contextmanager
def open_logs(folder: RunFolder, resumed_step: int | None, earlier_messages: str) -> Iterator[RunLogs]:
    """Open a run's logs, and copy jtrain's messages to train.log meanwhile."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(RunLogs(folder, Path(scratch), resumed_step)) as logs,
    ):
        with writing(logs.text_file):
            stream = logs.text_file.open("a", encoding="utf-8", errors="backslashreplace")
            stream.write(earlier_messages)
        try:
            with copy_messages(stream):
                yield logs
        finally:
            with writing(logs.text_file):
                stream.close()


class _CopyHandler(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        # A full disk is reported once, by the next write that matters, not with a traceback for each message.
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)


@contextlib.contextmanager
def copy_messages(stream: Any) -> Iterator[None]:
    handler = _CopyHandler(stream)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("jtrain").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("jtrain").removeHandler(handler)


def read_rows(folder: RunFolder) -> list[Row]:
    """Return the whole rows of metrics.jsonl. A crash may have left half of one."""
    file = folder.path / "metrics.jsonl"
    rows = []
    for line in file.read_bytes().splitlines() if file.exists() else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows
