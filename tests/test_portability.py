"""jtrain without what Linux has and macOS lacks. This is no substitute for running it on a Mac."""

import os
import platform
import shutil
from pathlib import Path

import jtrain
from jtrain.data.pipeline import workers
from jtrain.main import main
from jtrain.runtime import process
from tests.support import assert_same_bits, latest_weights


def test_a_run_needs_no_glibc_extended_attributes_affinity_or_dev_shm(tmp_path, monkeypatch, messages, request):
    monkeypatch.chdir(tmp_path)
    jtrain.train(jtrain.get_config("xor", {"steps": 5}), "linux")

    for name in ("getxattr", "setxattr", "sched_getaffinity", "posix_fadvise", "posix_fallocate", "memfd_create"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(os, "process_cpu_count", os.cpu_count, raising=False)  # As in Python 3.13 on macOS.
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    monkeypatch.setattr(workers, "_SHARED_MEMORY", str(tmp_path / "absent"))
    process._glibc.cache_clear()
    request.addfinalizer(process._glibc.cache_clear)

    assert main(["train", "--config=xor", "--config.steps=5", "--config.data.workers=1", "--workdir=mac"]) == 0
    assert_same_bits(latest_weights("mac"), latest_weights("linux"))
    assert "one thread" not in messages.text
    compare = ["compare", "mac", "--chart=chart.png"]
    assert main(compare) == 0
    assert main([*compare, "--metric=loss"]) == 0, "It must know the earlier chart for its own."
    shutil.copy(Path("mac/config.json"), "chart.png")
    assert main(compare) == 2
