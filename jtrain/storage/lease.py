"""A lease, which keeps a second trainer out of a run folder in a bucket, where there are no file locks.

Each trainer writes an object of its own under `.leases/`, and then looks for others. A bucket lists an object as soon
as it is written, so of two trainers at least one sees the other. This needs no conditional write, which not every
store has. A trainer keeps rewriting its object, and one that has not been rewritten for a while may be deleted.
"""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator

import fsspec

from jtrain.errors import InputError, TrainingError

logger = logging.getLogger(__name__)

EXPIRY_SECONDS = 60.0
RENEWAL_SECONDS = 5.0


class Lease:
    """One trainer's claim to the folder at `url`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._store, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._folder = f"{root}/.leases"
        self._file = f"{self._folder}/{uuid.uuid4().hex}"
        self._lock, self._renewed, self._is_lost = threading.Lock(), 0.0, False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Take the lease, renew it on a thread, and give it back. Raises `InputError` if another trainer has it."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._release)
            self._acquire()
            ended = threading.Event()
            thread = threading.Thread(target=self._keep_renewing, args=(ended,), daemon=True)
            thread.start()
            stack.callback(thread.join, RENEWAL_SECONDS)
            stack.callback(ended.set)
            yield

    def check(self) -> None:
        """Raise `TrainingError` if another trainer has taken over. Call it before writing to the folder."""
        if time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()
        if self._is_lost:
            raise TrainingError(
                f"Another trainer has taken over {self._url}, since this one was silent for over {EXPIRY_SECONDS:.0f} "
                "seconds. This one has stopped without saving."
            )

    def _acquire(self) -> None:
        self._renewed = self._write()
        if not (others := self._others()):
            return
        # Ages are measured by the store's clock alone, since the trainers' clocks may differ.
        now = self._store.modified(self._file).timestamp()
        self._release()  # A holder that has been silent would take this object for a successor's.
        deadline = time.monotonic() + min(max(others.values()) + EXPIRY_SECONDS - now, EXPIRY_SECONDS)
        if (seconds := deadline - time.monotonic()) > 0:
            logger.info("%s has a trainer's lease. Waiting up to %.0f s to see if it is alive.", self._url, seconds)
        while (seconds := deadline - time.monotonic()) > 0 and others:
            time.sleep(min(seconds, RENEWAL_SECONDS / 4))
            if not (current := self._others()).items() <= others.items():
                raise self._taken()
            others = current
        for file in others:
            with contextlib.suppress(FileNotFoundError):
                self._store.rm_file(file)
        self._renewed = self._write()
        if self._others():
            raise self._taken()

    def _keep_renewing(self, ended: threading.Event) -> None:
        while not ended.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # The next try may work. If none does, `check` raises the error.
                self._renew()

    def _renew(self) -> None:
        with self._lock:
            self._is_lost = self._is_lost or not self._store.exists(self._file)
            if self._is_lost:
                return
            began = self._write()
            # After a long silence, another trainer may have taken over between the two requests above.
            self._is_lost = time.time() - self._renewed > EXPIRY_SECONDS and bool(self._others())
            self._renewed = began

    def _write(self) -> float:
        """Write this trainer's object, and return a time just before it was written."""
        began = time.time()
        self._store.pipe_file(self._file, str(began).encode())
        return began

    def _others(self) -> dict[str, float]:
        """Return when each other trainer's object was last written."""
        times = {}
        for file in set(self._store.find(self._folder)) - {self._file}:
            with contextlib.suppress(FileNotFoundError):
                times[file] = self._store.modified(file).timestamp()
        return times

    def _release(self) -> None:
        with contextlib.suppress(Exception):  # A lease that stays behind expires.
            self._store.rm_file(self._file)

    def _taken(self) -> InputError:
        return InputError(f"Another trainer is running in {self._url}. Stop it, or name another --workdir.")
