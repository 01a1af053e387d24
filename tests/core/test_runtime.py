import os
import platform
import subprocess
import sys

import pytest

# Steps with 100 MB of scratch space, dispatched as the loop does: each before the last one's report is read.
STEPS = """
import jax, jax.numpy as jnp, jtrain
from benchmarks.memory import peak_resident_bytes
from jtrain.core import runtime

def step(x):
    square = jax.lax.optimization_barrier(jnp.outer(x, x))
    return x + 1e-9 * (square @ square[:, :8])[:, 0], x.sum()

runtime.start(jtrain.get_config("xor"))
x, report = jnp.ones(5000), None
program = jax.jit(step, donate_argnums=0).lower(x).compile()
before = peak_resident_bytes()
for _ in range(12):
    earlier, (x, report) = report, program(x)
    jax.device_get(earlier)
print((peak_resident_bytes() - before) / program.memory_analysis().temp_size_in_bytes)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_steps_reuse_one_block_of_scratch_space():
    # glibc's per-thread cache can pin a block or two more, by chance, and is turned off only at launch.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert float(subprocess.check_output([sys.executable, "-c", STEPS], env=environment)) < 1.5
