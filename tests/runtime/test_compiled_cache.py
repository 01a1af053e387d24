import os
import subprocess
import sys
import tempfile

import jax
import pytest

from jtrain.runtime import process
from jtrain.runtime.compilation import compiled_cache

COMPILE = """
import jax
from jtrain.runtime import process
with process.tuned_process():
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


@pytest.fixture
def set_jax_folder():
    before = jax.config.jax_compilation_cache_dir
    yield lambda folder: jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_compilation_cache_dir", before)


def folder_in_use():
    with process.tuned_process():
        return jax.config.jax_compilation_cache_dir


def test_programs_are_cached_in_a_folder_whose_name_is_not_text(tmp_path, monkeypatch, set_jax_folder):
    """Under LC_ALL=C, that is every name that is not ASCII."""
    set_jax_folder(None)
    monkeypatch.setenv("JTRAIN_CACHE", str(folder := tmp_path / "caf\udce9"))
    with process.tuned_process():
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        assert jax.jit(lambda x: x + 1)(1) == 2
    assert list(folder.glob("compiled/*-cache"))


def test_programs_that_others_could_have_written_are_dropped(empty_cache, set_jax_folder):
    set_jax_folder(None)
    program = empty_cache / "compiled/step-cache"
    program.parent.mkdir(parents=True)
    program.parent.chmod(0o777)
    program.touch()
    assert folder_in_use() == str(program.parent) and not program.exists()
    assert program.parent.stat().st_mode & 0o777 == empty_cache.stat().st_mode & 0o777 == 0o700
    program.touch()
    assert folder_in_use() == str(program.parent) and program.exists()


def test_a_link_to_a_folder_that_others_can_write_is_not_used(tmp_path, empty_cache, set_jax_folder, messages):
    set_jax_folder(None)
    empty_cache.mkdir()
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared").chmod(0o777)
    (tmp_path / "shared/step-cache").touch()
    (empty_cache / "compiled").symlink_to(tmp_path / "shared")
    assert folder_in_use() is None and "open to other users" in messages.text
    assert (tmp_path / "shared/step-cache").exists()


@pytest.mark.parametrize(("permissions", "is_used"), [(0o755, True), (0o775, False), (0o1777, False)])
def test_a_folder_set_in_jax_is_used_unless_others_can_write(permissions, is_used, set_jax_folder):
    # Nobody else can reach pytest's own folders, whatever their permissions.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, permissions)
        set_jax_folder(folder)
        assert folder_in_use() == (folder if is_used else None)
        assert jax.config.jax_compilation_cache_dir == folder


def test_the_least_recently_used_programs_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_cache, "MAX_BYTES", 2500)
    for name, written, used in (("old", 1, 1), ("used", 2, 9), ("unused", 3, 3), ("new", 8, 8)):
        (file := tmp_path / f"{name}-cache").write_bytes(bytes(1000))
        os.utime(file, (used, written))
    compiled_cache.trim(tmp_path)
    assert {file.name for file in tmp_path.glob("*-cache")} == {"used-cache", "new-cache"}


def test_tuned_kernels_make_room_too_and_a_users_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_cache, "MAX_BYTES", 0)
    kernel, own = tmp_path / "xla_gpu_per_fusion_autotune_cache_dir/a.textproto", tmp_path / "build/program"
    for file in (kernel, own):
        file.parent.mkdir()
        file.write_bytes(b"content")
    compiled_cache.trim(tmp_path)
    assert own.exists() and not kernel.exists()
