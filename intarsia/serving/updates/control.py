"""Pauses an engine, and updates its weights between two requests."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

from intarsia.model.towers.user_tower import UserTower
from intarsia.serving.device.startup import Setup
from intarsia.serving.device.weight_writes import Finish, ReplaceTower, Write
from intarsia.serving.engine.loop import Engine
from intarsia.serving.engine.thread import EngineThread
from intarsia.serving.errors import InputError
from intarsia.serving.intake.encoders.on_host import HostEncoder
from intarsia.serving.senses import Senses
from intarsia.serving.updates.adapter_reader import AdapterReader
from intarsia.serving.updates.model_update import ModelUpdate

PAUSE_MODES = ("abort", "wait", "keep")
_POLL_SECONDS = 0.005
# Why the engine holds new requests back. An update does not end a pause.
_PAUSE = "pause"
_UPDATE = "update"


class Control:
    """Its methods block, and any thread may call them."""

    def __init__(self, thread: EngineThread, setup: Setup, senses: Senses, adapters: AdapterReader) -> None:
        self.is_paused = False
        self._thread = thread
        self._setup = setup
        self._senses = senses
        self._adapters = adapters
        self._one_update = threading.Lock()

    def pause(self, mode: str, clear_cache: bool) -> None:
        if mode not in PAUSE_MODES:
            raise InputError(f"mode must be one of {', '.join(PAUSE_MODES)}.", "mode")
        self._thread.call(partial(self._pause, mode))
        self._wait_for(lambda engine: engine.is_drained or not self.is_paused)
        if clear_cache:
            self._thread.call(methodcaller("forget_results"))

    def resume(self) -> None:
        self._thread.call(self._resume)

    def update_weights(self, source: Any, encoder: str | None) -> None:
        with self._one_update:
            if encoder is None:
                self._update_model(source)
            else:
                self._update_encoder(encoder, source)

    def _pause(self, mode: str, engine: Engine) -> None:
        self.is_paused = True
        engine.hold(_PAUSE)
        if mode == "keep":
            engine.freeze()
        elif mode == "abort":
            for request in [request for request in engine.unfinished if request not in engine.held]:
                engine.abort(request)

    def _resume(self, engine: Engine) -> None:
        self.is_paused = False
        engine.is_frozen = False
        engine.release(_PAUSE)

    def _update_model(self, source: Any) -> None:
        with _refusing():
            update = ModelUpdate(source, self._setup)
        with self._drained():
            with _refusing():
                update.check_unchanged()
            self._write(update.writes(), then=partial(self._adapters.model_updated, update.changed, update.files))

    def _update_encoder(self, name: str, source: Any) -> None:
        if name not in self._senses.encoders:
            names = ", ".join(self._senses.encoders) or "none"
            raise InputError(f"encoder names no encoder that is loaded; these are: {names}.", "encoder")
        own = self._senses.encoders[name]
        if isinstance(own, HostEncoder):
            with _refusing():
                apply = own.checked_update(source)
            with self._drained():
                self._write([], then=apply)
            return
        [tower] = (one for one in self._setup.model.towers if isinstance(one, UserTower) and one.name == name)
        with _refusing():
            weights = tower.checked_weights(source)
        with self._drained():
            self._write([ReplaceTower(name, weights), Finish()])

    def _write(self, writes: Iterable[Write], then: Callable[[], None] = lambda: None) -> None:
        """In one turn of the engine's thread, so that nothing sees half of it, even if the caller is interrupted."""

        def write(engine: Engine) -> None:
            engine.write_weights(writes)
            then()
            engine.fail_outdated()

        self._thread.call(write)

    @contextmanager
    def _drained(self) -> Iterator[None]:
        try:
            self._thread.call(methodcaller("hold", _UPDATE))
            self._wait_for(attrgetter("is_drained"))
            yield
        finally:
            self._thread.call(methodcaller("release", _UPDATE))

    def _wait_for(self, condition: Callable[[Engine], bool]) -> None:
        while not self._thread.call(condition):
            time.sleep(_POLL_SECONDS)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"The update is refused, and the old weights stay. {error}", "source") from None
