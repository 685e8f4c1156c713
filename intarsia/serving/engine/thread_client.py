"""An `EngineClient` for an engine that runs on a thread of this process."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

from intarsia.serving.engine.commands import Command
from intarsia.serving.engine.core import EngineCore
from intarsia.serving.engine.request.request import Request, Retained, notify_all
from intarsia.serving.engine.stats import EngineStats, Load
from intarsia.serving.types.errors import AsleepError, EngineStoppedError

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_INBOX_SECONDS = 0.005  # The inbox gets this long between two steps. What is left in it waits for the next gap.


class ThreadClient:
    def __init__(self, core: EngineCore, on_stop: Callable[[str], None] = lambda reason: None) -> None:
        """Starts the engine's thread. `on_stop` is called once, on any thread, with the reason why it has stopped."""
        self.core = core
        self.stopped: str | None = None
        self._on_stop = on_stop
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unreceived: set[Request] = set()
        self._lock = threading.Lock()
        core.manager.wake = lambda request, error: self._inbox.put(partial(core.manager.resume, request, error))
        self._thread = threading.Thread(target=self._run, name="intarsia-engine", daemon=True)
        self._thread.start()

    @property
    def weight_updates(self) -> int:
        return self.core.weight_updates

    @property
    def sleeping(self) -> frozenset[str]:
        return self.core.sleeping

    def check(self) -> None:
        if self.stopped:
            raise EngineStoppedError(self.stopped)

    def add_requests(self, requests: Sequence[Request]) -> None:
        with self._lock:
            self.check()
            if self.sleeping:
                raise AsleepError
            self._unreceived.update(requests)
            self._inbox.put(partial(self._receive, requests))

    def abort(self, request: Request) -> None:
        self._inbox.put(partial(self.core.abort, request))

    def release(self, retained: Retained) -> None:
        self._inbox.put(partial(self.core.manager.release, retained))

    def control(self, command: Command[Result]) -> Result:
        self.check()
        result: Future[Result] = Future()

        def run() -> None:
            try:
                result.set_result(command.run(self.core))
            except AsleepError as error:  # Any other exception ends the engine.
                result.set_exception(error)

        self._inbox.put(run)
        while True:
            with suppress(TimeoutError):
                return result.result(timeout=0.5)
            self.check()

    def stats(self) -> EngineStats:
        return self.core.stats()

    def load(self) -> Load:
        unreceived = list(self._unreceived)
        on_the_way = sum(prompt.row_bytes for prompt in {request.prompt for request in unreceived})
        unfinished = self.core.manager.unfinished
        return Load(len(unreceived) + len(unfinished), on_the_way + unfinished.row_bytes)

    def give_way(self) -> None:
        self.core.handoff.give_way()

    def fail(self, reason: str) -> None:
        with self._lock:
            if not self.stopped:
                self.stopped = reason
                self._on_stop(reason)
        notify_all([*self._unreceived, *self.core.manager.unfinished])
        self._inbox.put(None)

    def close(self) -> None:
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _receive(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self.core.add(request)
            self._unreceived.discard(request)

    def _run(self) -> None:
        reason = "The engine has been closed."
        try:
            while self._drain_inbox():
                self.core.step()
        except EngineStoppedError as error:
            reason = str(error)
        except BaseException as error:  # A panic in a Rust library is no Exception.
            logger.error("The engine has failed", exc_info=not self.stopped)
            reason = f"The engine has failed with {type(error).__name__}; the log has the details."
        self.core.close()
        self.fail(reason)
        self.core.notify_readers()

    def _drain_inbox(self) -> bool:
        """Runs what has come, and waits for more while the engine is idle. Returns False once told to close."""
        deadline = time.monotonic() + _INBOX_SECONDS
        while not self.core.has_work or (not self._inbox.empty() and time.monotonic() < deadline):
            if not self.core.has_work:
                self.core.notify_readers()
            if (job := self._inbox.get()) is None:
                return False
            was_idle = not self.core.has_work
            job()
            if was_idle:
                deadline = time.monotonic() + _INBOX_SECONDS
            del job  # It holds requests, which an idle engine should not.
        return True
