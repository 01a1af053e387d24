"""The layout of a run folder or an export, and the record that describes it."""

import contextlib
import dataclasses
import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from jtrain.errors import InputError, TrainingError

FORMAT_VERSION = 2
"""The version of config.json that is written. All earlier versions are read."""

HOLDOUT_VERSION = 2
"""How a new run chooses its held-out rows. Version 1 ordered images by CRC-32, and version 2 uses their digests."""

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class RunRecord:
    """What config.json and the asset files hold: all that is needed to use the folder's weights."""

    config: dict[str, Any]
    assets: dict[str, Any]
    """What the recipe fitted to its data, such as a vocabulary. Each is a JSON file of its own."""
    data: dict[str, str] = dataclasses.field(default_factory=dict)
    """A fingerprint of each data set that the run trains or validates on."""
    holdout_version: int = HOLDOUT_VERSION
    format_version: int = FORMAT_VERSION
    """The version that the record was read in, which says how to interpret `data`."""


class RunFolder:
    """A run or an export, in a local folder or a bucket. No file in it names the folder, so it can be moved."""

    def __init__(self, path: PathLike) -> None:
        self.name = os.fspath(path)
        self.is_local = "://" not in self.name
        self.path = epath.Path(os.path.abspath(os.path.expanduser(path)) if self.is_local else self.name)
        self.config_file = self.path / "config.json"
        self.checkpoints = self.path / "checkpoints"
        self.weights_file = self.path / "weights.safetensors"
        self.report_file = self.path / "report.html"

    def __str__(self) -> str:
        return self.name

    def write(self, name: str, content: bytes) -> str:
        """Write a file here, and return its path as the user would type it."""
        write_atomically(self.path / name, content)
        return os.path.join(self.name, name)

    def read_record(self) -> RunRecord:
        """Read config.json and the assets, or raise `InputError` if this is not a run or an export."""
        if not self.config_file.exists():
            raise InputError(f"{self} is not a run or an export: it has no config.json.")
        header = _read_json(self.config_file)
        if not isinstance(header, dict) or not {"format_version", "config", "assets", "data"} <= header.keys():
            raise InputError(f"{self.config_file} was not written by jtrain. Name another folder.")
        if (version := header["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{self} has format version {version}, and this jtrain reads up to {FORMAT_VERSION}. Upgrade jtrain."
            )
        assets = {name: _read_json(self.path / f"{name}.json") for name in header["assets"]}
        return RunRecord(header["config"], assets, header["data"], header.get("holdout_version", 1), version)

    def write_record(self, record: RunRecord) -> None:
        """Write the assets and config.json, in the current format version."""
        header = {
            "format_version": FORMAT_VERSION,
            "config": record.config,
            "assets": sorted(record.assets),
            "data": record.data,
            "holdout_version": record.holdout_version,
        }
        # config.json is written last, so a folder that has it has the assets too.
        for name, content in (record.assets | {"config": header}).items():
            write_atomically(
                self.path / f"{name}.json", (json.dumps(content, ensure_ascii=False, indent=2) + "\n").encode()
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other trainers out. The system drops the lock when the process dies; buckets have no such lock."""
        if not self.is_local:
            yield
            return
        lock = filelock.FileLock(os.fspath(self.path / ".lock"))
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise InputError(f"Another trainer is running in {self}. Stop it, or name another --workdir.") from None
        try:
            yield
        finally:
            lock.release()


@contextlib.contextmanager
def writing(path: PathLike, failures: tuple[type[Exception], ...] = (OSError,)) -> Iterator[None]:
    """Turn a failed write to `path` into a `TrainingError` that gives the cause and the remedy."""
    try:
        yield
    except failures as error:
        raise TrainingError(
            f"Cannot write {os.fspath(path)}: {cause_of(error)}. Earlier checkpoints, if any, are intact. "
            "Free some space or fix the permissions, then run the same command again."
        ) from error


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Turn a failed read of `path` into an `InputError` that gives the cause."""
    try:
        yield
    except Exception as error:  # A bucket's client has many kinds of its own.
        raise InputError(f"{os.fspath(path)} cannot be read: {cause_of(error)}") from error


def cause_of(error: BaseException) -> str:
    """Say briefly why reading or writing failed."""
    # TensorStore's message runs to many lines, with the system's error number among them.
    number = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(number[1])) if number else getattr(error, "strerror", None) or str(error)


def write_atomically(file: epath.Path, content: bytes) -> None:
    """Replace a file by renaming a temporary one, so that neither a reader nor a crash sees half of it."""
    partial = file.with_name(f".{file.name}.partial")
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)


def json_line(row: dict[str, Any]) -> str:
    """Write a flat row as strict JSON, in which a number that is not finite becomes null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in row.items()}
    return json.dumps(finite, ensure_ascii=False)


def _read_json(file: epath.Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read: {error}") from None
