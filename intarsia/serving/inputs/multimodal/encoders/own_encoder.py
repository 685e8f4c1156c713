"""Defines what users' encoders have in common, wherever they run."""

import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import numpy as np

from intarsia.model.towers.encoder import Encoder, as_tuple
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.request.spans.host_rows import HostRows
from intarsia.serving.inputs.multimodal.holding import Hold, temporarily, unlimited
from intarsia.serving.thread_pools.cancellable import ThreadPool, wait_for_any
from intarsia.serving.thread_pools.waiting import WaitingRoom
from intarsia.serving.types.errors import EngineStoppedError, InputError

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

_PREPARERS = 16


class OwnEncoder(ABC):
    def __init__(self, encoder: Encoder, stopped: Future[str]) -> None:
        """Takes a future `stopped`, which is given the reason once the engine has stopped."""
        self.encoder = encoder
        self._stopped = stopped
        self._preparers = ThreadPool(f"prepare-{encoder.name}", _PREPARERS)
        self._room = WaitingRoom(f"the encoder {encoder.name!r}")

    def rows_of(self, data: Any, salt: str | None, field: str, hold: Hold = unlimited) -> Encoding | HostRows:
        """Prepares the data, and returns what stands for its rows, which are made elsewhere."""
        with self._room.seat(), temporarily(hold) as hold_inputs:
            if self.encoder.prepare:
                data = self._run_users_code(partial(self.encoder.prepare, data), field, calls_user=True)
            inputs = as_tuple(data)
            # The inputs are copied, and may then wait.
            hold_inputs(2 * sum(getattr(one, "nbytes", 0) for one in inputs))
            return self._rows_of_inputs(inputs, salt, field)

    @abstractmethod
    def _rows_of_inputs(self, inputs: tuple[Any, ...], salt: str | None, field: str) -> Encoding | HostRows: ...

    def _run_users_code(self, work: Callable[[], Result], field: str, calls_user: bool) -> Result:
        """Runs work on the encoder's inputs, and refuses the request if that raises.

        The user's own functions may be slow or may hang, so they get threads that no other prompt needs.
        """

        def work_or_refuse() -> Result:
            try:
                return work()
            except (Exception, SystemExit) as error:
                raise InputError(self._refusal(field) + self._cause(error), field) from error

        if not calls_user:
            return work_or_refuse()
        job = self._preparers.submit(work_or_refuse)
        try:
            self._wait_for(job.result)
            return job.result.result()
        finally:
            self._preparers.cancel(job)
            del job  # The job holds the error, whose traceback holds this frame and the request's data.

    def _wait_for(self, future: Future[Any]) -> None:
        """Waits without holding up other prompts. It raises if the caller leaves, or if the engine stops."""
        wait_for_any(future, self._stopped)
        if not future.done():
            raise EngineStoppedError(self._stopped.result())

    def _refusal(self, field: str) -> str:
        return f"{field} was refused by the encoder {self.encoder.name!r}: "

    def _cause(self, error: BaseException) -> str:
        """Returns what the client is told of an error: a ValueError's message, and of any other only its type."""
        if isinstance(error, ValueError):
            return str(error)[:500]
        # Log the traceback without the message, which may quote the request's data.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.warning("The encoder %r raised %s:\n%s", self.encoder.name, type(error).__name__, frames)
        return type(error).__name__


def size_of(data: bytes | np.ndarray) -> int:
    return len(data) if isinstance(data, bytes) else data.nbytes


def copy_of(data: bytes | np.ndarray) -> bytes | np.ndarray:
    return data if isinstance(data, bytes) else data.copy()
