"""Every command and program in the README."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jtrain

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "README.md").read_text("utf-8")
LINES = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
MAIN_JOB = "python -m jtrain.main --config=configs/ocr.py"
SAMPLE_TEXT = "The tide turns at 6:45, and the ferry leaves at 7."
SHORTER = "--config.steps=2 --config.data.demo_examples=16 --config.data.rendered_lines=8 --config.data.buckets=1"


def test_the_make_commands_lead_to_the_main_job_and_the_tests():
    """They install packages and run this very test, so make only prints what they would do."""
    commands = [line for line in LINES if line.startswith("make ")]
    environment = os.environ | {"MAKEFLAGS": "--dry-run --no-print-directory"}
    demo, test = (subprocess.check_output(x, shell=True, cwd=ROOT, env=environment, text=True) for x in commands)
    assert demo.endswith(f".venv/bin/{MAIN_JOB}\n") and MAIN_JOB in PAGE
    assert ".venv/bin/pytest" in test and ".venv/bin/ruff check" in test


@pytest.mark.parametrize("is_shortened", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_other_commands_work_in_a_checkout(is_shortened, tmp_path):
    for name in ("configs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").write_text(f'PATH="{os.path.dirname(sys.executable)}:$PATH"')
    script = "\n".join(line for line in LINES if not line.startswith("make "))
    environment = os.environ | {"PATH": os.defpath}
    if is_shortened:
        script = re.sub(r"--config=\S+", rf"\g<0> {SHORTER}", script)
    else:
        environment["XLA_FLAGS"] = ""  # Whole trainings need XLA's optimiser.
    printed = subprocess.check_output(["sh", "-ec", script], cwd=tmp_path, env=environment, text=True)
    assert printed.splitlines() == [SAMPLE_TEXT] * 2 and SAMPLE_TEXT in PAGE
    assert (tmp_path / "runs/ocr-demo/report.html").exists()


@pytest.mark.slow
def test_the_core_in_six_lines_trains():
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert len([line for line in code.splitlines() if line]) == 6
    exec(code, names := {})
    assert names["state"].step == 100
    state = jtrain.create_state(jtrain.get_config("ocr"))
    untrained = jax.jit(jtrain.eval_step)(state, next(jtrain.batches(state, "valid")))
    before, after = (sum(x.weight * x.total / x.count for x in terms.values()) for terms in (untrained, names["terms"]))
    assert after < 0.8 * before
