import os
import pickle

import numpy as np
import pytest

from jtrain.data.formats import images
from jtrain.data.image_cache import ImageCache
from tests.recipes.classify import support as classify
from tests.support import draw_line, recipe_for, write_lines

pytestmark = pytest.mark.usefixtures("empty_cache")

SOURCES = {
    "ocr": lambda folder, gb: recipe_for(
        folder / "lines.txt", "ocr_handwriting", stretch=1, cache_gb=gb
    ).training_data(),
    "vietocr": lambda folder, gb: recipe_for(folder / "lines.txt", "ocr_vietocr", cache_gb=gb).training_data(),
    "classify": lambda folder, gb: classify.recipe_for(folder / "xrays/train.csv", data__cache_gb=gb).training_data(),
}


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape or (10, 100), np.uint8)


def examples(source):
    return [source.example(index, np.random.default_rng(index))["image"].tobytes() for index in range(len(source))]


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("images/*/*"))


@pytest.mark.parametrize("name", SOURCES)
def test_each_image_is_decoded_once_and_gives_the_bits_of_an_uncached_one(name, tmp_path, empty_cache, monkeypatch):
    write_lines(tmp_path)
    classify.write_chexpert(tmp_path)
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda content, **keys: decoded.append(content) or decode(content, **keys))
    first, again = (examples(SOURCES[name](tmp_path, 1)) for _ in range(2))
    assert len(decoded) == len(set(decoded)) == 8 and stored_bytes(empty_cache)

    monkeypatch.setenv("JTRAIN_CACHE", str(tmp_path / "off"))
    assert first == again == examples(SOURCES[name](tmp_path, 0))
    assert not stored_bytes(tmp_path / "off")


def test_a_changed_file_is_noticed_even_with_its_old_time(tmp_path, monkeypatch):
    file, image = write_lines(tmp_path), tmp_path / "img/lines2.png"
    before, status = examples(recipe_for(file).training_data()), image.stat()
    draw_line("abc").save(image)
    os.utime(image, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = examples(recipe_for(file).training_data())
    assert [index for index in range(8) if before[index] != after[index]] == [2]
    monkeypatch.setenv("JTRAIN_CACHE", str(tmp_path / "off"))
    assert after == examples(recipe_for(file, cache_gb=0).training_data())


def test_other_processes_find_what_one_has_added_but_not_under_another_name():
    writer = ImageCache("name", 1)
    added = {2**64 - 1: noise(0), 5: noise(1, 3, 4, 3), 2**63: noise(2, 1, 1)}
    for digest, pixels in added.items():
        writer.add(digest, pixels)
    for reader in (writer, pickle.loads(pickle.dumps(writer)), ImageCache("name", 1)):
        for digest, pixels in added.items():
            np.testing.assert_array_equal(reader.get(digest), pixels, strict=True)
    assert writer.get(6) is None and ImageCache("other", 1).get(5) is None


@pytest.mark.parametrize("suffix", [".pixels", ".index"])
@pytest.mark.parametrize("damage", [lambda x: x[:-5], lambda x: x[:-5] + bytes(5), lambda x: b""])
def test_a_damaged_image_is_not_returned_and_is_stored_again(suffix, damage, empty_cache):
    ImageCache("name", 1).add(1, noise(0))
    (file,) = empty_cache.rglob(f"*{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    cache = ImageCache("name", 1)
    assert cache.get(1) is None
    cache.add(1, noise(0))
    np.testing.assert_array_equal(ImageCache("name", 1).get(1), noise(0))


def test_the_limit_holds_and_only_an_earlier_runs_images_make_room(empty_cache, messages):
    limit = 10_500
    earlier = ImageCache("earlier", limit / 1e9)
    for digest in range(6):
        earlier.add(digest, noise(digest))
    for file in empty_cache.rglob("*.pixels"):
        os.utime(file, (0, 0))
    cache = ImageCache("name", limit / 1e9)
    for digest in range(20):
        cache.add(digest, noise(digest))
        assert stored_bytes(empty_cache) <= limit
    assert [digest for digest in range(20) if cache.get(digest) is not None] == list(range(10))
    assert ImageCache("earlier", 1).get(0) is None
    assert messages.text.count("Raise data.cache_gb") == 1
