"""Puts an engine to sleep and wakes it, so that a trainer can use the device's memory in between."""

from collections.abc import Iterable
from typing import Any

from intarsia.serving.engine import commands
from intarsia.serving.engine.batch.step import SLEEP_TAGS
from intarsia.serving.engine.client import EngineClient
from intarsia.serving.thread_pools.cancellable import committing, stepping_aside
from intarsia.serving.thread_pools.waiting import PatientLock
from intarsia.serving.types.errors import AsleepError, InputError
from intarsia.serving.updates.control import check_mode, wait_for

_LEVELS = (1, 2)


class Sleep:
    """Its methods block, and any thread may call them."""

    def __init__(self, engine: EngineClient, one_update: PatientLock) -> None:
        self._engine = engine
        self._one_update = one_update  # The weights must not leave the device while an update is under way.

    @property
    def is_sleeping(self) -> bool:
        return bool(self._engine.sleeping)

    def sleep(self, level: Any, mode: str) -> None:
        if level not in _LEVELS:
            raise InputError("level must be 1 or 2. To stop an engine without freeing its memory, pause it.", "level")
        check_mode(mode)
        with self._one_update:
            try:
                self._engine.control(commands.BeginUpdate())
                if mode == "wait":
                    with stepping_aside():
                        wait_for(self._engine, commands.HasOnlyHeldRequests())
                with committing():
                    self._engine.control(commands.Sleep(aborts=mode == "abort"))
            finally:
                self._engine.control(commands.EndUpdate())

    def wake_up(self, tags: Iterable[str] | None) -> None:
        wanted = [tags] if isinstance(tags, str) else list(tags or SLEEP_TAGS)
        if any(tag not in SLEEP_TAGS for tag in wanted):
            raise InputError(f"tags may hold only {' and '.join(SLEEP_TAGS)}.", "tags")
        with self._one_update, committing():
            for tag in SLEEP_TAGS:
                if tag in wanted and not self._engine.control(commands.WakeUp(tag)):
                    raise AsleepError(
                        f"The device has too little free memory for the engine's {tag}, so it sleeps on. "
                        "Free what else is on the device, and call wake_up again."
                    )
