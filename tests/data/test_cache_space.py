"""The cache is private to its user, and all in it shares one limit."""

import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from jtrain.data import cache, cache_space
from jtrain.data.bad_rows import BadRow, report_bad_rows
from jtrain.data.formats import packs
from jtrain.data.image_cache import ImageCache
from jtrain.errors import InputError
from tests.recipes.classify import support as classify
from tests.recipes.clevr import support as clevr
from tests.recipes.ocr.page_support import TEXTS, draw_page, page_xml, write
from tests.support import recipe_for, write_lines

pytestmark = pytest.mark.usefixtures("empty_cache")

KEY = "0123456789abcdef" * 2


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def files_in(folder):
    return [file for file in folder.rglob("*") if file.is_file()]


def stored_bytes(folder):
    return sum(file.stat().st_size for file in files_in(folder))


def store(name, size, limit_gb=1):
    """Cache an entry of about this many bytes, and return whether it had to be computed."""
    computed = []
    cache.cached(name, lambda: computed.append(name) or {"x": np.zeros(size, np.uint8)}, limit_gb=limit_gb)
    return bool(computed)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    "use", [lambda: store("name", 10), lambda: ImageCache("name", 1).add(1, np.zeros((2, 2), np.uint8))]
)
def test_a_new_or_an_earlier_cache_is_closed_to_others(empty_cache, exists, use):
    if exists:
        (empty_cache / "images").mkdir(parents=True)
        empty_cache.chmod(0o775)
    assert use()
    assert mode(empty_cache) == 0o700 and files_in(empty_cache)


@pytest.mark.parametrize(("permissions", "names"), [(0o1777, []), (0o755, ["thesis.tex"])])
def test_a_folder_with_other_uses_stays_open_and_gets_a_private_one_inside(empty_cache, permissions, names):
    empty_cache.mkdir()
    empty_cache.chmod(permissions)
    for name in names:
        (empty_cache / name).touch()
    assert store("name", 10) and not store("name", 10)
    (entry,) = empty_cache.rglob("*.entry")
    assert mode(empty_cache) == permissions and mode(empty_cache / entry.relative_to(empty_cache).parts[0]) == 0o700


def test_another_users_cache_is_neither_read_nor_written(empty_cache, monkeypatch, messages):
    store("name", 10)
    before = files_in(empty_cache)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)  # Whatever this process creates is then another's.
    assert store("name", 10) and store("other", 10)
    assert not ImageCache("name", 1).add(1, np.zeros((2, 2), np.uint8))
    assert files_in(empty_cache) == before and messages.text.count("not a folder of your own") == 1


def test_what_earlier_releases_kept_outside_the_limit_is_deleted_and_nothing_else(empty_cache):
    earlier = [f"data/01/{KEY}.npz", f"scans/{KEY}.npz", f"log-mels/01/{KEY[:16]}.npy", f"features/{KEY}.h5"]
    others = {"scans/page.npz", "features/train.h5", "data/01/labels.npz", "images/cats/1.pixels"}
    for name in [*earlier, "bad-rows.txt", *others]:
        write(empty_cache / name, "x" * 5000)
    store("name", 100, limit_gb=2e-6)
    assert {str(x.relative_to(empty_cache)) for x in files_in(empty_cache) if x.suffix != ".entry"} == others


def test_entries_and_images_share_the_limit_and_the_least_recently_used_go(empty_cache, messages):
    limit = 35_000
    for name in "abc":
        store(name, 10_000, limit / 1e9)
        os.utime(cache.cache_file(name, ".entry"), (ord(name), ord(name)))
    assert not store("a", 10_000)
    assert ImageCache("name", limit / 1e9).add(1, np.zeros((100, 100), np.uint8))
    assert [cache.cache_file(name, ".entry").exists() for name in "abc"] == [True, False, True]

    before = files_in(empty_cache)
    assert store("huge", limit, limit / 1e9) and files_in(empty_cache) == before and "too small" in messages.text
    assert store("large", 30_000, limit / 1e9) and not store("large", 30_000)
    assert stored_bytes(empty_cache) <= limit


def test_features_stay_while_a_run_has_them_open(empty_cache):
    file = cache.cache_file("features", ".h5")
    file.parent.mkdir(parents=True)
    with h5py.File(file, "w") as opened:
        opened["features"] = np.zeros(10_000, np.uint8)
    with h5py.File(file):
        assert cache_space.make_room(empty_cache, 10_000, 15e-6) < 10_000 and file.exists()
    assert cache_space.make_room(empty_cache, 10_000, 15e-6) >= 10_000 and not file.exists()


def page_lines(folder, cache_gb):
    page, boxes = draw_page()
    write(folder / "p.png", page)
    return recipe_for(write(folder / "p.xml", page_xml("p.png", boxes, TEXTS)), cache_gb=cache_gb)


def records_without_an_index(folder, cache_gb):
    write_lines(folder)
    records = [{"image": file.read_bytes(), "text": "secret"} for file in sorted(folder.glob("img/*"))]
    packs.write_splits(folder / "pack", "lines", {"train": records})
    return recipe_for(f"tfds:{folder}/pack:train", cache_gb=cache_gb)


def table(folder, cache_gb):
    classify.write_chexpert(folder)
    return classify.recipe_for(folder / "xrays/train.csv", data__cache_gb=cache_gb)


def questions(folder, cache_gb):
    for number in range(2):
        write(folder / f"images/train/train_{number}.png", draw_page([str(number)])[0])
    program = '[{"function": "scene", "inputs": [], "value_inputs": []}]'
    rows = (f'{{"question": "Why?", "answer": "no", "program": {program}, "image_index": {x}}}' for x in range(2))
    file = write(folder / "questions/train.json", f'{{"questions": [{", ".join(rows)}]}}')
    return clevr.recipe_for("engine", file, data__images=folder / "images/train", data__cache_gb=cache_gb)


@pytest.mark.parametrize("make", [page_lines, records_without_an_index, table, questions])
def test_no_kind_of_data_passes_the_limit_and_the_examples_are_the_same(make, tmp_path, monkeypatch):
    examples = []
    for limit in (10**9, 4000, 0):
        monkeypatch.setenv("JTRAIN_CACHE", str(folder := tmp_path / f"cache {limit}"))
        (tmp_path / str(limit)).mkdir()
        source = make(tmp_path / str(limit), limit / 1e9).training_data()
        examples.append([source.example(x, np.random.default_rng(0))["image"].tobytes() for x in range(len(source))])
        assert min(limit, 1) <= stored_bytes(folder) <= limit
    assert examples[0] == examples[1] == examples[2]


def test_the_whole_list_of_bad_rows_is_private_and_not_in_the_cache(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(InputError) as raised:
        report_bad_rows([BadRow("labels.txt", line, "is bad") for line in range(1, 151)], False)
    file = Path(re.search("and 50 more, all listed in (.*)", str(raised.value))[1])
    assert len(file.read_text().splitlines()) == 150 and mode(file) == 0o600 and not files_in(empty_cache)


def test_a_name_that_is_not_ascii_finds_its_entry_in_the_c_locale():
    store("Việt", 10)
    code = r"""
from jtrain.data import cache
assert len(cache.cached("Vi\u1ec7t", dict)["x"]) == 10
assert cache.file_stamp("missing/Vi\u1ec7t.png") == cache.file_stamp("\0") == 0
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}, check=True)
