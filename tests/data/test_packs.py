"""The pack format, with OCR lines as its content. The recipes' own tests compare packs with loose files."""

import json
import os
import resource
import shlex
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import jtrain
from jtrain.commands.pack import pack
from jtrain.data import cache
from jtrain.data.formats import packs, shards
from jtrain.data.formats.records import TfdsSplit
from tests.support import LABELS, recipe_for, write_lines


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(packs, "_RECORDS_PER_SHARD", 3)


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


@pytest.mark.parametrize("name", ["[2024] scans", "a\\b @2,c*?{SPLIT}{", "x:1.0.0/y:train[1:2]", "Việt\udcff ::%s~"])
def test_a_pack_in_any_folder_opens_by_the_address_that_is_printed(name, tmp_path, monkeypatch, messages):
    monkeypatch.chdir(tmp_path)
    pack(jtrain.get_config("ocr", {"data.train": write_lines(tmp_path / "loose")}), name)
    flag = shlex.split(messages.messages[-1].partition("with: ")[2])[0]
    address = flag.removeprefix("--config.data.train=")
    lines = lines_of(address)
    assert lines.texts == LABELS and "is scanned" not in messages.text
    assert lines.contents([7, 0]) == [(tmp_path / f"loose/img/lines{row}.png").read_bytes() for row in (7, 0)]
    assert lines_of(f"{address}[1:3] + train[:1]").texts == [*LABELS[1:3], LABELS[0]]


def edit_json(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def test_a_converted_data_set_with_a_hyphen_in_its_split_is_read(tmp_path):
    packs.write_splits(tmp_path / "set/1.0.0", "set", {"test-dev": [{"image": b"1"}, {"image": b"2"}]})
    formats = {"fileFormat": "tfrecord", "alternativeFileFormats": ["array_record"]}
    edit_json(tmp_path / "set/1.0.0/dataset_info.json", lambda info: info.update(formats))
    assert TfdsSplit("tfds:set:1.0.0:test-dev[1:]", str(tmp_path)).read([0]) == [{"image": b"2"}]
    edit_json(tmp_path / "set/1.0.0/dataset_info.json", lambda info: info.pop("alternativeFileFormats"))
    with pytest.raises(jtrain.InputError, match="has no random access"):
        TfdsSplit("tfds:set:test-dev", str(tmp_path))


@pytest.mark.parametrize("keys", [{"names": ["cat", "chó"]}, {"num_classes": 3}])
def test_class_names_are_tfdss_and_nothing_that_the_features_name_is_imported(keys, tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    packs.write_splits(folder := tmp_path / "pack", "test", {"train": [{"image": b""}]})
    label = tfds.features.ClassLabel(**keys)
    tfds.features.FeaturesDict({"label": label, "text": tfds.features.Text()}).save_config(folder)
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    edit_json(folder / "features.json", lambda features: features.update(pythonClassName="planted.Features"))
    split = TfdsSplit(f"tfds:{folder}:train", None)
    assert split.class_names("label") == label.names and split.class_names("text") == []

    (folder / "label.labels.txt").write_text("one\n")
    with pytest.raises(jtrain.InputError, match=r"classes, but its label\.labels\.txt names 1"):
        TfdsSplit(f"tfds:{folder}:train", None).class_names("label")


@pytest.mark.parametrize("outside", ["../other/pack", "{absolute}"])
def test_no_name_in_a_pack_reaches_outside_its_folder(outside, tmp_path, messages):
    folder, other = pack_lines(tmp_path), pack_lines(tmp_path / "other")
    file, outside = folder / "dataset_info.json", outside.format(absolute=other)
    file.write_text(file.read_text().replace("ocr-train.index", f"{outside}/ocr-train.index"))
    assert not TfdsSplit(f"tfds:{folder}:train", None).load_index() and "is missing" in messages.text
    file.write_text(file.read_text().replace("{DATASET}", f"{outside}/ocr"))
    with pytest.raises(jtrain.InputError, match="lacks the shard"):
        TfdsSplit(f"tfds:{folder}:train", None)


def test_a_store_that_arrayrecord_cannot_read_is_refused():
    with pytest.raises(jtrain.InputError, match="neither on a disk nor in a gs:// bucket"):
        TfdsSplit("tfds:memory://pack:train", None)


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
