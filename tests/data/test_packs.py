"""The pack format, with OCR lines as its content. The recipes' own tests compare packs with loose files."""

import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import threading

import fsspec
import numpy as np
import pytest

import jtrain
from jtrain.commands.pack import pack
from jtrain.data import cache
from jtrain.data.formats import packs, shards
from jtrain.data.formats.records import TfdsSplit
from tests.support import LABELS, recipe_for, write_lines


class Indexed(packs.IndexedRecords):
    def __init__(self, contents):
        self.contents, self.notes = contents, {}

    def __iter__(self):
        return ({"image": content} for content in self.contents)

    def columns(self):
        return {}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(packs, "_RECORDS_PER_SHARD", 3)


@pytest.fixture
def bucket(tmp_path):
    """Copies a folder to fsspec's store in memory, which is read by the same calls as `gs://`."""
    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"

    def upload(folder):
        store.pipe({f"{url}/{file.name}": file.read_bytes() for file in folder.iterdir()})
        return url

    yield upload
    store.rm(url, recursive=True)


def pack_lines(folder, labels=LABELS):
    file = write_lines(folder / "loose", labels)
    valid = write_lines(folder / "loose", ["x", "y"], "valid.txt")
    pack(jtrain.get_config("ocr", {"data.train": file, "data.valid": valid}), folder / "pack")
    return folder / "pack"


def lines_of(address, **keys):
    return recipe_for(address, **keys).splits.dataset("train")


@pytest.mark.parametrize("keys", [{"trim": False}, {"trim": True}, {"straighten": True}])
def test_with_an_empty_cache_no_record_is_read_under_any_crop(tmp_path, monkeypatch, keys):
    folder = pack_lines(tmp_path)
    loose = lines_of(tmp_path / "loose/lines.txt", **keys)
    monkeypatch.setenv("JTRAIN_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(TfdsSplit, "read", lambda *_: pytest.fail("a record was read"))
    for split, rows in {"train": slice(None), "train[:75%]": slice(6), "train[1shard:]": slice(3, None)}.items():
        packed = recipe_for(f"tfds:{folder}:{split}", **keys).training_data().dataset
        assert packed.texts == LABELS[rows]
        assert [column.tolist() for column in packed.scan] == [column[rows].tolist() for column in loose.scan]


def test_slices_and_sums_select_what_tfds_selects(tmp_path):
    import tensorflow_datasets as tfds

    folder = pack_lines(tmp_path)
    for split in ("train[2:7]", "train[-30%:]", "valid+train[40%:90%]", "train[1shard]", "all"):
        expected = list(tfds.builder_from_directory(folder).as_data_source(split))
        lines = lines_of(f"tfds:{folder}:{split}")
        assert lines.texts == [record["text"].decode() for record in expected]
        assert lines.contents(range(len(lines))) == [record["image"] for record in expected]
    with pytest.raises(jtrain.InputError, match="no usable lines"):
        recipe_for(f"tfds:{folder}:train[3:3]").training_data()


@pytest.mark.parametrize("fault", ["is missing", "is damaged", "is another pack's", "shards are not those"])
def test_an_index_that_does_not_fit_is_reported_and_not_used(tmp_path, messages, fault):
    folder = pack_lines(tmp_path)
    index, expected = folder / "ocr-train.index.npz", LABELS
    if fault == "is missing":
        index.unlink()
    elif fault == "is damaged":
        index.write_bytes(index.read_bytes()[:-9])
    elif fault == "is another pack's":
        shutil.copy(pack_lines(tmp_path / "other", LABELS[::-1]) / index.name, index)
    else:
        image, expected = (tmp_path / "loose/img/lines0.png").read_bytes(), ["new"] * 3 + LABELS[3:]
        padded = {"image": image + np.random.default_rng(0).bytes(99_999), "text": "new"}
        packs.write_splits(tmp_path / "other", "ocr", {"train": [padded] * 3})
        shutil.copy(tmp_path / "other/ocr-train.array_record-00000", folder)
    assert lines_of(f"tfds:{folder}:train").texts == expected
    assert "is scanned, because" in messages.text and fault in messages.text


def test_sizes_from_another_version_of_the_crop_are_not_used(tmp_path, monkeypatch, messages):
    folder = pack_lines(tmp_path)
    monkeypatch.setattr(cache, "VERSION", cache.VERSION + 1)
    assert lines_of(f"tfds:{folder}:train", trim=True).scan.sizes.all()
    assert "another version" in messages.text


def test_a_shard_that_is_wrong_or_missing_is_named(tmp_path):
    folder, name = pack_lines(tmp_path), "ocr-train.array_record-00001"
    shutil.copy(pack_lines(tmp_path / "other", LABELS[::-1]) / name, folder)  # Padding gives it the same size.
    lines = lines_of(f"tfds:{folder}:train")
    with pytest.raises(jtrain.InputError, match=f"record 4 .*does not match the pack's index.*{name}"):
        lines.contents([0, 3])
    (folder / name).write_bytes(bytes((folder / name).stat().st_size))
    with pytest.raises(jtrain.InputError, match=f"{name} cannot be read"):
        lines_of(f"tfds:{folder}:train").contents([0, 3])
    (folder / name).unlink()
    with pytest.raises(jtrain.InputError, match=f"lacks the shard {name}"):
        lines_of(f"tfds:{folder}:train")


def test_a_batch_is_one_read_and_its_shards_are_read_at_the_same_time(tmp_path, monkeypatch):
    source = recipe_for(f"tfds:{pack_lines(tmp_path)}:train", cache_gb=0).training_data()
    barrier, read, reads = threading.Barrier(3, timeout=30), shards._read, []

    def read_together(shard, positions):
        reads.append(positions)
        barrier.wait()
        return read(shard, positions)

    monkeypatch.setattr(shards, "_read", read_together)
    rows = [7, 0, 4, 2, 3]
    contents = source.dataset.contents(rows)
    assert contents == [(tmp_path / f"loose/img/lines{row}.png").read_bytes() for row in rows]
    assert sorted(reads) == [[0, 2], [1], [1, 0]]


def test_a_bucket_is_read_by_spans_wherever_block_headers_fall(tmp_path, monkeypatch, bucket):
    # The first record of each shard ends a byte further on, from before the first block's end to well after it.
    rng = np.random.default_rng(0)
    contents = [rng.bytes(size) for first in range(65_300, 65_440) for size in (first, 5, 9)] + [rng.bytes(200_000)]
    packs.write_splits(tmp_path / "pack", "test", {"train": Indexed(contents)})
    split = TfdsSplit(f"tfds:{bucket(tmp_path / 'pack')}:train", None)
    split.load_index()
    rows = rng.permutation(len(contents)).tolist()
    assert [record["image"] for record in split.read(rows)] == [contents[row] for row in rows]


def test_a_bucket_that_loses_a_shard_gives_a_message(tmp_path, bucket):
    url = bucket(pack_lines(tmp_path))
    lines = pickle.loads(pickle.dumps(lines_of(f"tfds:{url}:train[2:]")))
    assert lines.contents([1]) == [(tmp_path / "loose/img/lines3.png").read_bytes()]
    fsspec.filesystem("memory").rm(f"{url}/ocr-train.array_record-00001")
    with pytest.raises(jtrain.InputError, match=r"cannot be read.*00001"):
        lines.contents([0, 1])


def test_a_pack_may_have_more_shards_than_the_process_has_descriptors(tmp_path):
    contents = [b"%d" % number for number in range(3 * 400)]
    packs.write_splits(tmp_path / "pack", "test", {"train": ({"image": content} for content in contents)})
    split, limits = TfdsSplit(f"tfds:{tmp_path}/pack:train", None), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * len(os.listdir("/dev/fd")) + 64, limits[1]))
    try:
        records = split.read(range(len(split))) + [split.read([row])[0] for row in range(len(split))]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [record["image"] for record in records] == 2 * contents


def test_files_may_be_links_and_their_owner_needs_no_passwd_entry(tmp_path, monkeypatch):
    def unknown(number):
        raise KeyError(f"uid not found: {number}")

    (tmp_path / "links").mkdir()
    for file in pack_lines(tmp_path).iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    monkeypatch.setattr("grp.getgrgid", unknown)
    split = TfdsSplit(f"tfds:{tmp_path}/links:train", None)
    assert split.load_index()["text"].tolist() == LABELS and len(set(split.stamps())) == len(LABELS)


def test_reading_a_pack_does_not_import_tfds(tmp_path):
    code = f"""
import json, sys
from jtrain.data.formats.records import TfdsSplit
split = TfdsSplit("tfds:{pack_lines(tmp_path)}:train", None)
print(json.dumps([split.load_index()["text"][2], split.read([2])[0]["text"].decode(), list(sys.modules)]))
"""
    indexed, read, modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert indexed == read == LABELS[2] and "tensorflow_datasets" not in modules
