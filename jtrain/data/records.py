"""TensorFlow Datasets in ArrayRecord shards, read by index and written in order, without TensorFlow.

A data set is found by its files alone. TFDS's registry, which can look in the cloud, is never asked.
"""

import functools
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from tqdm import tqdm

from jtrain.data.handles import Reopens
from jtrain.errors import InputError

PREFIX = "tfds:"

Record = dict[str, bytes | str]

_PACK_VERSION = "1.0.0"
_RECORDS_A_SHARD = 10_000
_INFO = "dataset_info.json"


def parse_address(address: str) -> tuple[str, str]:
    """Split `tfds:NAME:SPLIT`. The name may hold colons, as `name:1.0.0` does, and so may `train[:10%]`."""
    match = re.fullmatch(rf"{PREFIX}([^\[]+):(\w+(?:[\[+].*)?)", address)
    if match is None:
        raise InputError(f"{address} is not of the form tfds:NAME:SPLIT, such as tfds:packed/lines:train.")
    return match[1], match[2]


class Split(Reopens):
    """One split of a prepared data set. NAME is its folder, or its name under `data_dir` or TFDS's own."""

    handle = "_source"

    def __init__(self, address: str, data_dir: str | None) -> None:
        self._address = address
        name, self._split = parse_address(address)
        self._folder = _find(name, data_dir)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a record's single whole numbers, and its text and files as bytes. Images stay encoded."""
        from tensorflow_datasets.proto import tf_example_pb2

        source = self._source
        try:
            features = tf_example_pb2.Example.FromString(source[index]).features.feature
        except Exception as error:  # ArrayRecord and protobuf each have errors of their own for damage.
            raise InputError(f"{self._address}: record {index + 1} cannot be read ({error}). Pack it again.") from error
        values = {name: x.bytes_list.value or x.int64_list.value for name, x in features.items()}
        return {name: value[0] for name, value in values.items() if len(value) == 1}

    def class_names(self, feature: str) -> list[str]:
        """Return the names of a `ClassLabel` feature's numbers, or none if there is no such feature."""
        features = self._source.dataset_info.features
        return list(getattr(features[feature], "names", ())) if feature in features else []

    def stamp(self) -> str:
        """Return a text that changes when any file of the data set does."""
        files = [(file.name, file.stat().length, _change_time(file)) for file in sorted(self._folder.iterdir())]
        return repr([str(self._folder), self._split, files])

    @functools.cached_property
    def _source(self) -> Any:
        import tensorflow_datasets as tfds  # Here, since importing it takes seconds.

        try:
            builder = tfds.builder_from_directory(self._folder)
            if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
                raise InputError(f"{self._folder} has no random access. Prepare it with file_format='array_record'.")
            method = tfds.decode.DeserializeMethod.RAW_BYTES
            return builder.as_data_source(self._split, deserialize_method=method)
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{self._address} cannot be opened: {error}") from error


def write_splits(folder: Path, name: str, splits: Mapping[str, Iterable[Record]]) -> dict[str, int]:
    """Write a data set, keeping the records' order, and return each split's size. It appears whole or not at all."""
    import tensorflow_datasets as tfds

    streams = {split: iter(records) for split, records in splits.items()}
    firsts = {split: next(records) for split, records in streams.items()}
    kinds = {str: tfds.features.Text, bytes: lambda: tfds.features.Tensor(shape=(), dtype=np.object_)}
    features = {key: kinds[type(value)]() for key, value in next(iter(firsts.values())).items()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent)
    try:
        partial = Path(scratch, "partial")
        partial.mkdir()
        identity = tfds.core.DatasetIdentity(name, tfds.core.Version(_PACK_VERSION), os.fspath(partial), __name__)
        info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
        writer = tfds.core.SequentialWriter(info, _RECORDS_A_SHARD, file_format="array_record")
        writer.initialize_splits(list(splits))
        for split, rest in streams.items():
            records = itertools.chain([firsts[split]], rest)
            writer.add_examples({split: tqdm(records, split, unit=" records", leave=False, disable=None)})
        writer.close_all()
        partial.replace(folder)
    finally:
        shutil.rmtree(scratch)
    return {split: info.splits[split].num_examples for split in splits}


def _change_time(file: epath.Path) -> int:
    # epath gives whole seconds, and shards are padded to like sizes, so a quick rewrite would pass for the original.
    return file.stat().mtime if "://" in str(file) else os.stat(file).st_ctime_ns


def _find(name: str, data_dir: str | None) -> epath.Path:
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    named = epath.Path(os.path.expanduser(data_dir)) / name.replace(":", "/")
    folder = epath.Path(name) if "://" in name or os.path.isabs(name) else named
    if (folder / _INFO).exists():
        return folder
    versions = [file.parent for file in folder.glob(f"*/{_INFO}") if re.fullmatch(r"\d+\.\d+\.\d+", file.parent.name)]
    if not versions:
        raise InputError(
            f"There is no prepared data set in {folder}. Give its folder, or NAME[/CONFIG][:VERSION] under data.root "
            "or TFDS_DATA_DIR. jtrain downloads nothing."
        )
    return max(versions, key=lambda version: [int(number) for number in version.name.split(".")])
