import os
import subprocess
import sys

from jtrain.runtime.compilation import compiled_cache

COMPILE = """
import jax
from jtrain.runtime import process
with process.tuned():
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.jit(lambda x: x + 1)(1)
"""


def test_a_truncated_program_is_written_again_without_a_warning(empty_cache, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")

    def compile_and_list():
        assert not subprocess.run([sys.executable, "-c", COMPILE], capture_output=True, check=True).stderr
        return {file: file.read_bytes() for file in empty_cache.glob("compiled/*-cache")}

    compile_and_list()
    ((file, whole),) = compile_and_list().items()
    file.write_bytes(whole[:100])
    assert len(compile_and_list()[file]) > 0.9 * len(whole)


def test_the_least_recently_used_programs_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_cache, "MAX_BYTES", 2500)
    for name, written, used in (("old", 1, 1), ("used", 2, 9), ("unused", 3, 3), ("new", 8, 8)):
        (file := tmp_path / f"{name}-cache").write_bytes(bytes(1000))
        os.utime(file, (used, written))
    compiled_cache.trim(tmp_path)
    assert {file.name for file in tmp_path.glob("*-cache")} == {"used-cache", "new-cache"}
