"""The worker processes that read data. One pool serves training and the evaluations inside it.

The pool is loky's, which does not import the user's script again. A script therefore needs no `__main__` guard, which
matters because workers are on by default beside an accelerator.
"""

import contextlib
import functools
import hashlib
import multiprocessing.resource_tracker
import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import loky
import loky.backend.resource_tracker

from jtrain.errors import STOP_SIGNALS, TrainingError, warn_once
from jtrain.user_code import add_own_modules, own_modules

T = TypeVar("T")

_SHARED_MEMORY = "/dev/shm"
_MAX_DEFAULT_WORKERS_PER_DEVICE = 16
_ATTEMPTS = 3
_SAFE_PATH = "PYTHONSAFEPATH"
"""Without this variable, a new Python process looks first in the working directory for the modules that start it."""
_ENVIRONMENT = {
    _SAFE_PATH: "1",
    "JAX_PLATFORMS": "cpu",  # The accelerator belongs to the training process.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # loky would take the pages of memory-mapped files for a leak.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1"),
}

_open = threading.local()


def count_workers(configured: int | None) -> int:
    """Return `data.workers` or, if it is not set, the spare cores. There are none when the CPU runs the steps."""
    if configured is not None:
        return configured
    import jax  # Workers import this module, and need no JAX.

    if jax.default_backend() == "cpu":
        return 0
    # Each worker holds its own copy of the labels, and a host may run one training process for each device.
    return min(loky.cpu_count() - 1, _MAX_DEFAULT_WORKERS_PER_DEVICE * jax.local_device_count())


@contextlib.contextmanager
def in_workers(function: Callable[[int], T], count: int) -> Iterator[Callable[[int], T] | None]:
    """Provide a thread-safe function that calls `function` in one of `count` processes and waits for the result.

    Inside another such block, it uses that block's processes. If workers cannot run the function, it warns and
    provides None.
    """
    with contextlib.ExitStack() as stack:
        remote = None
        try:
            if not getattr(_open, "pool", None):
                _open.pool = stack.enter_context(contextlib.closing(_Pool(count)))
                stack.callback(delattr, _open, "pool")
            remote = _open.pool.share(function)
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            warn_once(
                f"Data is read on one thread, because worker processes cannot read it ({error}). They need a Source "
                f"that can be pickled, and a writable {_SHARED_MEMORY}. --config.data.workers=0 turns them off."
            )
        yield remote


class _Pool:
    """Processes that load each function once, from a file, and return its results through shared memory."""

    def __init__(self, count: int) -> None:
        self._count, self._lock = count, threading.Lock()
        with contextlib.ExitStack() as stack:
            folder = functools.partial(tempfile.TemporaryDirectory, prefix="jtrain-", ignore_cleanup_errors=True)
            self._functions = stack.enter_context(folder())
            self._results = stack.enter_context(folder(dir=_SHARED_MEMORY if os.path.isdir(_SHARED_MEMORY) else None))
            self._executor: loky.ProcessPoolExecutor | None = self._start()
            self._folders = stack.pop_all()

    def share(self, function: Callable[[int], T]) -> Callable[[int], T]:
        # A file is named after its content, so that the workers load a validation set only for the first evaluation.
        pickled = pickle.dumps(own_modules()) + cloudpickle.dumps(function)
        file = Path(self._functions, hashlib.sha256(pickled).hexdigest())
        if not file.exists():
            file.write_bytes(pickled)
        self._run(_check_loads, file)
        return functools.partial(self._call, file)

    def close(self) -> None:
        with self._lock, self._folders:
            executor, self._executor = self._executor, None
            if executor:
                executor.shutdown(kill_workers=True)

    def _start(self) -> loky.ProcessPoolExecutor:
        _start_resource_trackers()
        arguments = os.getpid(), (self._functions, self._results)
        return loky.ProcessPoolExecutor(self._count, initializer=_init_worker, initargs=arguments, env=_ENVIRONMENT)

    def _call(self, function_file: Path, item: int) -> Any:
        result_file, result = self._run(_work, function_file, item, self._results)
        if result_file is None:
            warn_once(
                f"{_SHARED_MEMORY} is too small for the workers' batches, so some take a slower route. "
                "Enlarge it (with Docker, --shm-size=8g), or lower data.workers."
            )
            return result
        with open(result_file, "rb") as opened:
            os.unlink(result_file)
            return pickle.load(opened)

    def _run(self, task: Callable[..., T], *arguments: Any) -> T:
        """Run a task in a worker. If any worker dies, loky ends them all, so start new ones and try again."""
        for _ in range(_ATTEMPTS):
            if (executor := self._executor) is None:
                break
            try:
                return executor.submit(task, *arguments).result()
            except loky.BrokenProcessPool:
                with self._lock:
                    if self._executor is executor:
                        warn_once("A data worker died, perhaps for lack of memory. New workers have been started.")
                        self._executor = self._start()
        raise TrainingError("Data workers keep dying. Lower data.workers if memory is short; 0 runs without them.")


def _start_resource_trackers() -> None:
    """Start loky's two helper processes with the stop signals blocked. They ignore only SIGINT and SIGTERM."""
    if hasattr(signal, "pthread_sigmask"):
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with _safe_path():
                loky.backend.resource_tracker.ensure_running()
                multiprocessing.resource_tracker.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextlib.contextmanager
def _safe_path() -> Iterator[None]:
    """Set the variable for the processes that start in the block, where no argument can pass it."""
    with contextlib.ExitStack() as stack:
        if _SAFE_PATH not in os.environ:
            os.environ[_SAFE_PATH] = "1"
            stack.callback(os.environ.pop, _SAFE_PATH, None)
        yield


@functools.lru_cache(4)
def _load(file: Path) -> Callable[[int], Any]:
    with file.open("rb") as opened:
        add_own_modules(pickle.load(opened))
        return pickle.load(opened)


def _check_loads(file: Path) -> None:
    _load(file)


def _work(function_file: Path, item: int, folder: str) -> tuple[str | None, Any]:
    """Return the name of a file that holds the result or, if there is no room for one, the result itself."""
    result, file = _load(function_file)(item), os.path.join(folder, os.urandom(16).hex())
    try:
        with open(file, "wb") as opened:
            pickle.dump(result, opened, pickle.HIGHEST_PROTOCOL)
    except OSError:
        Path(file).unlink(missing_ok=True)
        return None, result
    return file, None


def _init_worker(parent: int, folders: tuple[str, ...]) -> None:
    """Make a worker live exactly as long as the training process.

    It ignores the stop signals that reach the whole process group, and it exits if the training process is killed.
    """
    os.environ.pop(_SAFE_PATH)  # A script that the user's code starts must still find the modules beside it.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
