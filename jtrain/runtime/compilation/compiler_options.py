"""The options that XLA compiles every step with, for each platform."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

_YNNPACK = "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"


def compiler_options(devices: Sequence[Any], deterministic: bool) -> dict[str, Any]:
    """Return the options for a program that runs on these devices."""
    if devices[0].platform == "cpu":
        return _cpu_options(len(devices))
    if devices[0].platform == "gpu":
        return _gpu_options(deterministic)
    return {}


def quick_compiler_options(devices: Sequence[Any]) -> dict[str, Any]:
    """Return further options for a program that does little work. On a CPU they turn off LLVM's optimisations."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    return {name: x for name, x in options.items() if devices[0].platform == "cpu" and _cpu_accepts(name, x)}


def _cpu_options(count: int) -> dict[str, Any]:
    # YNNPACK's convolutions run at 60% of the speed of Eigen's. Leaving them off this list selects Eigen's.
    options: dict[str, Any] = {"xla_cpu_experimental_ynn_fusion_type": _YNNPACK}
    # Without this analysis, XLA copies every weight and both its moments before it updates them.
    options["xla_cpu_copy_insertion_use_region_analysis"] = True
    if count > 1:
        # XLA's default CPU schedule lets a collective inside a loop race one outside it, and devices that take
        # them in different orders wait for each other for ever. This schedule runs few operations at once.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    return {name: value for name, value in options.items() if _cpu_accepts(name, value)}


def _gpu_options(deterministic: bool) -> dict[str, Any]:
    # Some strided inputs make Triton's compiler abort, and each of its products must be tuned while compiling.
    options: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
    if not deterministic:
        return options
    # The cache of tuned kernels is not keyed by the first option, so it could supply an ordinary run's kernels.
    return options | {"xla_gpu_deterministic_ops": True, "xla_gpu_per_fusion_autotune_cache_dir": ""}


@functools.cache
def _cpu_accepts(name: str, value: Any) -> bool:
    """Try an option on an empty program. A later XLA may drop it, and would then refuse every program."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        try:
            jax.jit(lambda: None).lower().compile({name: value})
        except jax.errors.JaxRuntimeError:
            return False
    return True
