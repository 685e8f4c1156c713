"""Bounds the prompts that wait for one slow thing, such as an encoder or a download, since each holds a thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from intarsia.serving.thread_pools.cancellable import check_cancelled, stepping_aside
from intarsia.serving.types.errors import TooManyWaitingError

_MAX_WAITING = 1024
_CHECK_SECONDS = 0.1


class WaitingRoom:
    """Counts those who wait, and refuses one too many. Its `subject` names what they wait for, in the error."""

    def __init__(self, subject: str) -> None:
        self.count = 0
        self._subject = subject
        self._lock = threading.Lock()

    @contextmanager
    def seat(self) -> Iterator[None]:
        with self._lock:
            if self.count >= _MAX_WAITING:
                raise TooManyWaitingError(f"Too many requests wait for {self._subject}. Try again later.")
            self.count += 1
        try:
            yield
        finally:
            with self._lock:
                self.count -= 1


class PatientLock:
    """This lock may be held for long. A job that waits for it steps aside, and gives up if its caller leaves."""

    def __init__(self, subject: str, holders: int = 1) -> None:
        self._room = WaitingRoom(subject)
        self._lock = threading.BoundedSemaphore(holders)

    def __enter__(self) -> None:
        if self._lock.acquire(blocking=False):
            return
        with self._room.seat(), stepping_aside():
            while not self._lock.acquire(timeout=_CHECK_SECONDS):
                check_cancelled()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
