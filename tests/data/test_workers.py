import errno
import os
import signal
import subprocess
import sys
import threading

import jax
import loky
import numpy as np
import pytest

import jtrain
from jtrain.data import cache
from jtrain.data.pipeline import workers
from jtrain.data.pipeline.prefetch import prefetch
from tests.support import assert_same_bits, latest_weights, rows_without_speeds, toy


def read_all(read, count=4, **options):
    with prefetch(read, range(count), **{"workers": 1} | options) as results:
        return list(results)


@pytest.mark.parametrize(("backend", "cores", "expected"), [("cpu", 8, 0), ("gpu", 8, 7), ("tpu", 200, 16)])
def test_workers_default_to_the_spare_cores_beside_an_accelerator(backend, cores, expected, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setattr(loky, "cpu_count", lambda: cores)
    assert workers.count_workers(None) == expected * (jax.local_device_count() if cores == 200 else 1)
    assert (workers.count_workers(0), workers.count_workers(3)) == (0, 3)


def test_batches_are_put_on_the_device_before_they_are_asked_for():
    is_put = [threading.Event() for _ in range(3)]
    with prefetch(int, range(3), put=lambda item: is_put[item].set() or -item) as results:
        assert next(results) == 0 and is_put[1].wait(60)
        assert list(results) == [-1, -2]


def test_a_script_needs_no_main_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os\nfrom jtrain.data.pipeline.prefetch import prefetch\nprint('began')\n"
        "with prefetch(lambda item: os.getpid(), range(2), 1) as results:\n    print(os.getpid() in results)"
    )
    assert subprocess.check_output([sys.executable, script], text=True).split() == ["began", "False"]


def test_a_full_shared_memory_gets_a_message_and_the_same_batches(messages):
    class TooLarge(int):
        """Fails when it is first pickled, which is into the shared memory."""

        def __reduce__(self):
            if not vars(self):
                self.has_failed = True
                raise OSError(errno.ENOSPC, "No space left on device")
            return int, (int(self),)

    assert read_all(lambda item: TooLarge(item)) == [0, 1, 2, 3]
    assert messages.text.count("--shm-size") == 1


def test_a_dead_worker_is_replaced_but_not_for_ever(tmp_path, messages):
    def die_once(item):
        if item == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return item

    assert read_all(die_once) == [0, 1, 2, 3] and "A data worker died" in messages.text
    with pytest.raises(jtrain.TrainingError, match="keep dying"):
        read_all(lambda item: os.kill(os.getpid(), signal.SIGKILL))


def test_a_workers_error_keeps_its_type_and_message():
    def fail(item):
        raise jtrain.InputError(f"row {item} is bad")

    with pytest.raises(jtrain.InputError, match="row 0 is bad"):
        read_all(fail)


def test_what_cannot_be_pickled_is_read_on_a_thread(messages):
    lock = threading.Lock()
    assert read_all(lambda item: (lock.locked(), os.getpid())) == [(False, os.getpid())] * 4
    assert "Data is read on one thread" in messages.text


def test_the_first_scan_uses_workers():
    cache.scan("name", "origin", [readers := np.zeros(200, int)], lambda row: [os.getpid()], workers=1)
    assert len(set(readers)) == 1 and readers[0] != os.getpid()


@pytest.mark.parametrize(
    ("seconds_for_a_worker", "cores", "is_shared"), [(1e-9, 2, True), (1e-9, 1, False), (1e9, 2, False)]
)
def test_by_default_a_long_scan_is_shared_among_the_cores(seconds_for_a_worker, cores, is_shared, monkeypatch):
    monkeypatch.setattr("jtrain.data.pipeline.prefetch._TRIAL_SECONDS", 0)
    monkeypatch.setattr("jtrain.data.pipeline.prefetch._SECONDS_FOR_A_WORKER", seconds_for_a_worker)
    monkeypatch.setattr(loky, "cpu_count", lambda: cores)
    readers, squares = np.zeros((2, 300), int)
    cache.scan("name", "origin", [readers, squares], lambda row: [os.getpid(), row**2], workers=None)
    assert squares.tolist() == [row**2 for row in range(300)]
    assert readers[0] == os.getpid() and (readers[-1] != os.getpid()) == is_shared


def test_steps_evaluations_and_rounds_all_use_workers_and_give_the_same_bits(tmp_path, monkeypatch):
    keys = {"steps": 4, "batch_size": 2, "eval_every": 2, "toy__round_steps": 2, "toy__noise": 0.1}
    jtrain.train(toy(**keys), tmp_path / "thread")
    monkeypatch.setattr("tests.toy.Sequences.fingerprint", lambda _: "")  # The default would read some rows here.
    # A worker imports the recipe afresh, and so has the real method.
    monkeypatch.setattr("tests.toy.Sequences.example", lambda *_: pytest.fail("the training process has read a row"))
    jtrain.train(toy(**keys, data__workers=1), tmp_path / "workers")
    assert_same_bits(latest_weights(tmp_path / "workers"), latest_weights(tmp_path / "thread"))
    assert rows_without_speeds(tmp_path / "workers") == rows_without_speeds(tmp_path / "thread")


def test_without_put_ahead_the_callers_thread_puts_each_item():
    with prefetch(int, range(3), put=lambda item: (item, threading.get_ident()), put_ahead=False) as results:
        assert list(results) == [(item, threading.get_ident()) for item in range(3)]
