import numpy as np
import pytest

from jtrain.data import cache


@pytest.fixture(autouse=True)
def in_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JTRAIN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def compute():
    def function():
        function.calls += 1
        return {"array": np.arange(3), "texts": ["Việt", "\udc80", None]}

    function.calls = 0
    return function


def test_an_entry_is_computed_again_only_if_its_stamp_changes_or_it_is_damaged(compute, tmp_path):
    for stamp, calls in [(1, 1), (1, 1), (2, 2), (2, 2)]:
        entry = cache.cached("name", compute, stamp)
        assert compute.calls == calls and entry.keys() == {"array", "texts"}
        assert entry["array"].tolist() == [0, 1, 2] and entry["texts"] == ["Việt", "\udc80", None]
    (file,) = tmp_path.rglob("*.npz")
    file.write_bytes(file.read_bytes()[:100])
    assert cache.cached("name", compute, 2)["array"].tolist() == [0, 1, 2] and compute.calls == 3


def test_a_cache_that_cannot_be_written_warns_once_and_costs_only_time(compute, tmp_path, messages):
    (tmp_path / "cache").touch()
    assert all(cache.cached("name", compute)["array"].tolist() == [0, 1, 2] for _ in range(2))
    assert compute.calls == 2 and messages.text.count("JTRAIN_CACHE") == 1
