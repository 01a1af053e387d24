"""Writing a pack: a TFDS data set in ArrayRecord format, with an index for each split. `records.py` reads it."""

import abc
import hashlib
import io
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from jtrain.data import cache
from jtrain.data.formats import records
from jtrain.data.formats.records import Record
from jtrain.errors import InputError

_PACK_VERSION = "1.0.0"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}"
_RECORDS_PER_SHARD = 100_000
"""Under the usual limit on open files, only ten shards of a bucket stay open, and opening one again is slow."""


class IndexedRecords(Iterable[Record]):
    """A split's records that get an index. It holds their text features, and the arrays of `columns`."""

    notes: Mapping[str, Any]
    """JSON values that `TfdsSplit.notes` returns. They are stored apart from the index, and outlive it."""

    @abc.abstractmethod
    def columns(self) -> dict[str, np.ndarray]:
        """Return arrays with a row for each record. This is called once all records are written."""


def write_splits(folder: Path, name: str, splits: Mapping[str, Iterable[Record]]) -> dict[str, int]:
    """Write a data set to `folder` atomically, keeping the records' order. Return the size of each split."""
    import tensorflow_datasets as tfds  # Imported here because the import takes seconds.

    streams = {split: iter(stream) for split, stream in splits.items()}
    first_records = {split: next(stream, {}) for split, stream in streams.items()}
    if empty := [split for split, record in first_records.items() if not record]:
        raise InputError(f"The split {empty[0]} has no records to pack.")
    feature_types = {str: tfds.features.Text, bytes: lambda: tfds.features.Tensor(shape=(), dtype=np.object_)}
    types = {key: type(value) for record in first_records.values() for key, value in record.items()}
    features = tfds.features.FeaturesDict({key: feature_types[kind]() for key, kind in types.items()})
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent)
    try:
        partial = Path(scratch, "partial")
        partial.mkdir()
        entries, split_infos = {}, []
        for split, source in splits.items():
            template = tfds.core.ShardedFileTemplate(
                data_dir=partial, template=_TEMPLATE, dataset_name=name, split=split, filetype_suffix="array_record"
            )
            writer = _SplitWriter(template, features, source if isinstance(source, IndexedRecords) else None)
            stream = itertools.chain([first_records[split]], streams[split])
            writer.write_shards(iter(tqdm(stream, split, unit=" records", leave=False, disable=None)))
            entries[split] = writer.write_index(partial / f"{name}-{split}.index.npz")
            split_infos.append(tfds.core.SplitInfo(split, writer.lengths, writer.total_bytes, template))
        identity = tfds.core.DatasetIdentity(name, tfds.core.Version(_PACK_VERSION), os.fspath(partial), __name__)
        info = tfds.core.DatasetInfo(builder=identity, description=json.dumps({"jtrain": entries}), features=features)
        info.set_file_format("array_record")
        info.set_splits(tfds.core.SplitDict(split_infos))
        info.write_to_directory(partial)
        partial.replace(folder)
    finally:
        shutil.rmtree(scratch)
    return {split.name: split.num_examples for split in split_infos}


class _SplitWriter:
    """Writes one split's shards and, if `indexed` is given, gathers its index on the way."""

    def __init__(self, template: Any, features: Any, indexed: IndexedRecords | None) -> None:
        self._template, self._features, self._indexed = template, features, indexed
        self.lengths: list[int] = []
        self.total_bytes = 0
        self._shards: list[tuple[int, int]] = []
        self._checksums: list[int] = []
        self._texts: dict[str, list[str]] = {}

    def write_shards(self, stream: Iterator[Record]) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        # Images are compressed already.
        options = "group_size:1,uncompressed" if self._indexed else "group_size:1"
        for number, first in enumerate(stream):
            file = Path(self._template.sharded_filepath(shard_index=number, num_shards=None))
            writer, sizes = ArrayRecordWriter(os.fsencode(file), options), []
            for record in itertools.chain([first], itertools.islice(stream, _RECORDS_PER_SHARD - 1)):
                writer.write(content := self._serialise(record))
                sizes.append(len(content))
            writer.close()
            self.lengths.append(len(sizes))
            self.total_bytes += sum(sizes)
            if self._indexed:
                self._shards.append((len(sizes), file.stat().st_size))

    def write_index(self, file: Path) -> dict[str, Any]:
        """Write the index, if there is one, and return the split's entry in the data set's description."""
        if not self._indexed:
            return {}
        header = json.dumps({"format": records.INDEX_FORMAT, "shards": self._shards, "texts": self._texts})
        arrays: dict[str, Any] = self._indexed.columns() | {
            "json": np.frombuffer(header.encode(), np.uint8),
            "checksums": np.array(self._checksums, np.uint64),
        }
        np.savez_compressed(buffer := io.BytesIO(), **arrays)
        file.write_bytes(content := buffer.getvalue())
        return {"index": file.name, "sha256": hashlib.sha256(content).hexdigest(), "notes": self._indexed.notes}

    def _serialise(self, record: Record) -> bytes:
        texts = {key: value for key, value in record.items() if isinstance(value, str)}
        # A file's name may not be UTF-8.
        encoded = {key: text.encode(errors="surrogateescape") for key, text in texts.items()}
        content = self._features.serialize_example(record | encoded)
        if self._indexed:
            self._checksums.append(cache.digest(content))
            for key, text in texts.items():
                self._texts.setdefault(key, []).append(text)
        return content
