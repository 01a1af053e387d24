import numpy as np
import pytest

from jtrain.data import cache

pytestmark = pytest.mark.usefixtures("empty_cache")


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
    (file,) = tmp_path.rglob("*.entry")
    file.write_bytes(file.read_bytes()[:100])
    assert cache.cached("name", compute, 2)["array"].tolist() == [0, 1, 2] and compute.calls == 3


def test_a_cache_that_cannot_be_written_warns_once_and_costs_only_time(compute, tmp_path, messages):
    (tmp_path / "cache").touch()
    assert all(cache.cached("name", compute)["array"].tolist() == [0, 1, 2] for _ in range(2))
    assert compute.calls == 2 and messages.text.count("JTRAIN_CACHE") == 1


def test_an_interrupted_scan_goes_on_where_it_stopped():
    measured, stamps = [], np.arange(1, 301, dtype=np.uint64)[::-1]

    def scan(stop_at=None):
        def measure(row):
            if row == stop_at:
                raise MemoryError
            measured.append(row)
            return [row**2]

        measured.clear()
        cache.scan("name", "origin", [squares := np.zeros(300, int)], measure, stamps, limit_gb=1)
        return squares.tolist()

    with pytest.raises(MemoryError):
        scan(stop_at=200)
    assert scan() == [row**2 for row in range(300)]
    assert min(measured) > 100 and max(measured) == 299
    assert scan() == [row**2 for row in range(300)] and not measured
