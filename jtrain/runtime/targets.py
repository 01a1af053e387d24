"""The hardware that `jtrain check` compiles for. A GPU or TPU here is only a description, and runs nothing."""

import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jtrain.errors import InputError, name_extra
from jtrain.runtime.plugins import CUDA_PACKAGES

_GPUS_IN_A_HOST = 8
# Autotuning needs a real GPU. Triton's products are off in a real run too.
_WITHOUT_AUTOTUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Target(NamedTuple):
    """Devices to compile for."""

    devices: Sequence[Any]
    capacity: int | None
    """The bytes that a program may use on each. None on a TPU, whose compiler refuses a program that needs more."""
    compiler_options: dict[str, Any]


class _Gpu(NamedTuple):
    """What differs between the GPUs, as CUDA reports it. Sizes are in bytes."""

    name: str
    generation: int
    multiprocessors: int
    lanes: int
    gigahertz: float
    memory: int
    bandwidth: int
    l2_cache: int
    shared_memory: int

    def describe(self) -> str:
        """Return XLA's `GpuTargetConfigProto` as text."""
        features = "ACCELERATED_FEATURES" if self.generation >= 9 else "NONE"
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            runtime_version {{ major: 12 minor: 9 }}
            dnn_version_info {{ major: 9 minor: 10 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {self.generation} feature_extension: {features} }}
                core_count: {self.multiprocessors} fpus_per_core: {self.lanes} clock_rate_ghz: {self.gigahertz}
                device_memory_size: {self.memory} memory_bandwidth: {self.bandwidth} l2_cache_size: {self.l2_cache}
                shared_memory_per_core: {self.shared_memory}
                shared_memory_per_block: {48 << 10} shared_memory_per_block_optin: {self.shared_memory - 1024}
                registers_per_core_limit: 65536 registers_per_block_limit: 65536
                threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
                block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            }}
        """


_GPUS = {
    "h100": _Gpu("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 84_942_979_072, 3_352 * 10**9, 50 << 20, 228 << 10),
    "h200": _Gpu("NVIDIA H200", 9, 132, 128, 1.98, 143_156 << 20, 4_800 * 10**9, 50 << 20, 228 << 10),
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 85_100_068_864, 2_039 * 10**9, 40 << 20, 164 << 10),
}


def find_target(name: str, count: int | None) -> Target:
    """Return `count` devices of the kind `name`: by default one, or all of a TPU topology.

    Call it before anything else uses JAX. It keeps JAX on the CPU, so that a real accelerator is left to its users.
    """
    if count is not None and count < 1:
        raise InputError(f"--devices is {count}, but must be at least 1.")
    if not (name in ("cpu", *_GPUS) or re.fullmatch(r"v\d\w*:\d+(x\d+)+", name)):
        raise InputError(f"--target is {name!r}, but must be {', '.join(_GPUS)}, cpu or a TPU topology like v5e:4x4.")
    jax.config.update("jax_platforms", "cpu")
    if name == "cpu":
        return _cpu_target(count or 1)
    return _gpu_target(name, count or 1) if name in _GPUS else _tpu_target(name, count)


def _cpu_target(count: int) -> Target:
    jax.config.update("jax_num_cpu_devices", count)
    return Target(jax.devices(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // count, {})


def _gpu_target(name: str, count: int) -> Target:
    if not any(map(importlib.util.find_spec, CUDA_PACKAGES)):
        raise InputError(f"--target={name} needs JAX's GPU compiler, which is {name_extra('check')}")
    gpu = _GPUS[name]
    in_a_host = count if count <= _GPUS_IN_A_HOST else math.gcd(count, _GPUS_IN_A_HOST)
    topology = f"1x{count // in_a_host}x{in_a_host}"
    devices = topologies.get_topology_desc(name, "cuda", target_config=gpu.describe(), topology=topology).devices
    share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    return Target(devices, int(gpu.memory * float(share or _default_share())), _WITHOUT_AUTOTUNING)


def _default_share() -> float:
    """JAX reserves 75% of a GPU. From 0.12.1 on it may grow into the rest, of which CUDA itself needs a little."""
    return 0.95 if jax.__version_info__ >= (0, 12, 1) else 0.75


def _tpu_target(name: str, count: int | None) -> Target:
    if not importlib.util.find_spec("libtpu"):
        raise InputError(f"--target={name} needs libtpu, which is {name_extra('tpu')}")
    # Off a TPU, libtpu would otherwise ask a metadata server what it is running on.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    try:
        devices = topologies.get_topology_desc(name, "tpu").devices
    except RuntimeError as error:
        raise InputError(f"libtpu cannot describe --target={name}: {error}") from None
    if count not in (None, len(devices)):
        raise InputError(f"--devices is {count}, but {name} has {len(devices)}. Leave --devices out.")
    return Target(devices, None, {})
