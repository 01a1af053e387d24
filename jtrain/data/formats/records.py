"""Reading and writing TensorFlow Datasets (TFDS) in ArrayRecord format, without TensorFlow.

A data set is found from its files alone. The TFDS registry is never used, because it may contact cloud storage.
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

from jtrain.data.formats.handles import ReopensInWorkers
from jtrain.errors import InputError

PREFIX = "tfds:"

Record = dict[str, bytes | str]

_PACK_VERSION = "1.0.0"
_RECORDS_PER_SHARD = 10_000
_INFO = "dataset_info.json"


def parse_address(address: str) -> tuple[str, str]:
    """Return the name and split of `tfds:NAME:SPLIT`. Both may contain colons: `mnist:1.0.0`, `train[:10%]`."""
    match = re.fullmatch(rf"{PREFIX}([^\[]+):(\w+(?:[\[+].*)?)", address)
    if match is None:
        raise InputError(f"{address} is not of the form tfds:NAME:SPLIT, such as tfds:packed/lines:train.")
    return match[1], match[2]


class TfdsSplit(ReopensInWorkers):
    """Random access to one split of a prepared data set, given as `tfds:NAME:SPLIT`.

    NAME is the data set's folder, or its name under `data_dir`, which defaults to TFDS's data directory.
    """

    handle = "_source"

    def __init__(self, address: str, data_dir: str | None) -> None:
        self._address = address
        name, self._split = parse_address(address)
        self._folder = _find_folder(name, data_dir)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Return a record's single-valued features: integers as they are, and text and encoded images as bytes."""
        from tensorflow_datasets.proto import tf_example_pb2

        source = self._source
        try:
            features = tf_example_pb2.Example.FromString(source[index]).features.feature
        except Exception as error:  # ArrayRecord and protobuf raise different errors for a damaged record.
            raise InputError(f"{self._address}: record {index + 1} cannot be read ({error}). Pack it again.") from error
        values = {name: x.bytes_list.value or x.int64_list.value for name, x in features.items()}
        return {name: value[0] for name, value in values.items() if len(value) == 1}

    def class_names(self, feature: str) -> list[str]:
        """Return the class names of a `ClassLabel` feature, or an empty list if there is no such feature."""
        features = self._source.dataset_info.features
        return list(getattr(features[feature], "names", ())) if feature in features else []

    def stamp(self) -> str:
        """Return a cache key that changes when any file of the data set changes."""
        files = [(file.name, file.stat().length, _change_time(file)) for file in sorted(self._folder.iterdir())]
        return repr([str(self._folder), self._split, files])

    @functools.cached_property
    def _source(self) -> Any:
        import tensorflow_datasets as tfds  # Imported here because the import takes seconds.

        try:
            builder = tfds.builder_from_directory(self._folder)
            if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
                raise InputError(f"{self._folder} has no random access. Prepare it with file_format='array_record'.")
            method = tfds.decode.DeserializeMethod.RAW_BYTES
            return builder.as_data_source(self._split, deserialize_method=method)
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{self._address} cannot be opened: {error}") from error


def write_splits(folder: Path, name: str, splits: Mapping[str, Iterable[Record]]) -> dict[str, int]:
    """Write a data set to `folder` atomically, keeping the records' order. Return the size of each split."""
    import tensorflow_datasets as tfds

    streams = {split: iter(records) for split, records in splits.items()}
    first_records = {split: next(records) for split, records in streams.items()}
    feature_types = {str: tfds.features.Text, bytes: lambda: tfds.features.Tensor(shape=(), dtype=np.object_)}
    features = {key: feature_types[type(value)]() for key, value in next(iter(first_records.values())).items()}
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent)
    try:
        partial = Path(scratch, "partial")
        partial.mkdir()
        identity = tfds.core.DatasetIdentity(name, tfds.core.Version(_PACK_VERSION), os.fspath(partial), __name__)
        info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
        writer = tfds.core.SequentialWriter(info, _RECORDS_PER_SHARD, file_format="array_record")
        writer.initialize_splits(list(splits))
        for split, rest in streams.items():
            records = itertools.chain([first_records[split]], rest)
            writer.add_examples({split: tqdm(records, split, unit=" records", leave=False, disable=None)})
        writer.close_all()
        partial.replace(folder)
    finally:
        shutil.rmtree(scratch)
    return {split: info.splits[split].num_examples for split in splits}


def _change_time(file: epath.Path) -> int:
    # epath's times are whole seconds and shards are padded to the same sizes, so it would miss a quick rewrite.
    return file.stat().mtime if "://" in str(file) else os.stat(file).st_ctime_ns


def _find_folder(name: str, data_dir: str | None) -> epath.Path:
    """Return the folder of the named data set. If the name has no version, choose the newest."""
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    under_data_dir = epath.Path(os.path.expanduser(data_dir)) / name.replace(":", "/")
    folder = epath.Path(name) if "://" in name or os.path.isabs(name) else under_data_dir
    if (folder / _INFO).exists():
        return folder
    versions = [file.parent for file in folder.glob(f"*/{_INFO}") if re.fullmatch(r"\d+\.\d+\.\d+", file.parent.name)]
    if not versions:
        raise InputError(
            f"There is no prepared data set in {folder}. Give its folder, or NAME[/CONFIG][:VERSION] under data.root "
            "or TFDS_DATA_DIR. jtrain downloads nothing."
        )
    return max(versions, key=lambda version: [int(number) for number in version.name.split(".")])
