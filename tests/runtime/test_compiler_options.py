from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from jtrain.config.loading import resolve_config
from jtrain.runtime.compilation import compiler_options as options
from jtrain.runtime.devices import Devices
from tests.support import toy


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("deterministic", [False, True])
def test_gpus_get_the_options_that_their_run_needs_and_xla_knows_them(hosts, deterministic):
    gpus = [SimpleNamespace(platform="gpu", process_index=index % hosts) for index in range(4)]
    chosen = options.compiler_options(gpus, deterministic)
    assert "xla_gpu_shard_autotuning" not in chosen  # Sharing it out is what makes the hosts choose the same kernels.
    assert chosen["xla_gpu_enable_triton_gemm"] is False
    assert chosen.get("xla_gpu_deterministic_ops", False) == deterministic
    assert (chosen.get("xla_gpu_per_fusion_autotune_cache_dir") == "") == deterministic
    assert jax.jit(jnp.negative).lower(1).compile(chosen)(1) == -1  # An unknown option is an error on every platform.


def test_a_cpu_option_that_xla_refuses_is_left_out(monkeypatch):
    assert options._cpu_accepts("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
    assert not options._cpu_accepts("xla_cpu_dropped_in_a_later_version", "1")
    monkeypatch.setattr(options, "_YNNPACK", "A_VALUE_THAT_WAS_DROPPED")
    assert [*options.compiler_options(jax.devices("cpu")[:1], False)] == ["xla_cpu_copy_insertion_use_region_analysis"]


@pytest.mark.parametrize(("precision", "expected"), [(None, "DEFAULT"), ("high", "HIGH"), ("highest", "HIGHEST")])
def test_matmul_precision_reaches_the_steps_and_nothing_else(precision, expected):
    devices, x = Devices(resolve_config(toy(matmul_precision=precision)).settings), jnp.ones((2, 2))
    with jax.default_matmul_precision("default"):
        assert f"precision = [{expected}, " in devices.jit(lambda x: x @ x).lower(x).as_text()
        assert "precision = [DEFAULT, " in jax.jit(lambda x: x @ x).lower(x).as_text()
