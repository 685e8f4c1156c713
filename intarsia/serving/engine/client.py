"""The one interface through which the rest of the package reaches an engine."""

import time
from collections.abc import Sequence
from typing import Protocol, TypeVar

from intarsia.serving.engine.commands import Command
from intarsia.serving.engine.request.request import Request, Retained
from intarsia.serving.engine.stats import EngineStats, Load

Result = TypeVar("Result")
_SLOT_WAIT_SECONDS = 0.01  # A command waits this long between tries, while running requests hold every adapter slot.


class EngineClient(Protocol):
    """Any thread may call these. Requests, aborts, releases and commands take effect in the order of the calls."""

    @property
    def stopped(self) -> str | None:
        """Returns why the engine no longer runs, or None while it does."""

    @property
    def weight_updates(self) -> int:
        """Counts the times that the weights have been replaced."""

    @property
    def sleeping(self) -> frozenset[str]:
        """Returns what the device has given up. Until it has all back, new requests raise AsleepError."""

    def check(self) -> None:
        """Raises EngineStoppedError if the engine no longer runs."""

    def add_requests(self, requests: Sequence[Request]) -> None:
        """Starts the requests. The engine writes their results into them, and calls their `notify`."""

    def abort(self, request: Request) -> None:
        """Ends a request, unless it has ended already."""

    def release(self, retained: Retained) -> None:
        """Frees the state that a request has left, when no other is to go on from it."""

    def control(self, command: Command[Result]) -> Result:
        """Runs a command between two steps, and waits for its result."""

    def stats(self) -> EngineStats:
        """Returns a snapshot of the engine's figures, without waiting for a step to end."""

    def load(self) -> Load:
        """Returns what is unfinished. It is cheap enough to call for every request."""

    def give_way(self) -> None:
        """Waits briefly while the engine is busy between two steps. A reader calls it before it takes the GIL."""

    def fail(self, reason: str) -> None:
        """Stops the engine and tells every reader why, even if the engine is stuck."""

    def close(self) -> None:
        """Stops the engine, and waits until it has let go of the device."""


def run_when_possible(engine: EngineClient, command: Command[Result | None]) -> Result:
    """Repeats a command that gives None while its adapter has no slot."""
    while (result := engine.control(command)) is None:
        time.sleep(_SLOT_WAIT_SECONDS)
    return result
