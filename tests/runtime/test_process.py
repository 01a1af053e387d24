import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

# Steps with 100 MB of scratch space, dispatched as the loop does: each before the last one's report is read.
STEPS = """
import resource, jax, jax.numpy as jnp
from benchmarks.support.memory import peak_resident_bytes
from jtrain.runtime import process

def step(x):
    square = jax.lax.optimization_barrier(jnp.outer(x, x))
    return x + 1e-9 * (square @ square[:, :8])[:, 0], x.sum()

(tuned := process.tuned_process()).__enter__()
x, report = jnp.ones(5000), None
program = jax.jit(step, donate_argnums=0).lower(x).compile()
before, faults = peak_resident_bytes(), resource.getrusage(0).ru_minflt
for _ in range(12):
    earlier, (x, report) = report, program(x)
    jax.device_get(earlier)
touched = (resource.getrusage(0).ru_minflt - faults) * resource.getpagesize()
print(max(peak_resident_bytes() - before, touched) / program.memory_analysis().temp_size_in_bytes)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")
def test_steps_reuse_their_scratch_space():
    # A small allocation can pin a second block, by chance. glibc's per-thread cache can pin more.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert float(subprocess.check_output([sys.executable, "-c", STEPS], env=environment)) < 2.5


# Runs ACTION in a fresh process, and checks that the process is as it was.
HOST = """
import gc, logging, os, platform, signal, sys, warnings
import jax, matplotlib, numpy as np
from PIL import Image

def settings():
    loggers = [logging.getLogger(name) for name in (None, "jtrain", "asyncio")]
    return {
        "jax": {name: jax.config.values[name] for name in options},
        "logging": [(x.level, x.propagate, list(x.handlers), list(x.filters)) for x in loggers],
        "pillow": [Image.MAX_IMAGE_PIXELS, [x for x in warnings.filters if "PIL" in x[2].__module__]],
        "signals": [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)],
        "plots": matplotlib.rcParams.copy(),
        "other": [gc.get_threshold(), list(sys.path), np.geterr()],
    }

def resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

options = list(jax.config.values)
before = settings()
import jtrain
ACTION
after = settings()
assert after == before, {name: (before[name], after[name]) for name in before if before[name] != after[name]}
if platform.libc_ver()[0] == "glibc":
    start = resident_megabytes()
    np.ones(300_000_000, np.uint8)
    assert resident_megabytes() - start < 100, "Freed memory is not returned."
"""


def run_in_a_fresh_process(action, folder):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment["JTRAIN_CACHE"] = str(folder / "cache")
    command = [sys.executable, "-c", HOST.replace("ACTION", action)]
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_loading_and_predicting_change_no_setting_of_the_process(tmp_path):
    case = Path(__file__).parents[1] / "format_1"
    action = f"assert jtrain.load({str(case / 'run')!r}).predict({str(case / 'img')!r})[1]['text'] == '12'"
    run_in_a_fresh_process(action, tmp_path)
    assert not (tmp_path / "cache").exists()


def test_training_restores_the_settings_that_it_changes(tmp_path):
    run_in_a_fresh_process("jtrain.train(jtrain.get_config('xor', {'steps': 2}), 'run').evaluate()", tmp_path)
