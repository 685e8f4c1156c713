"""Pauses an engine, and updates its weights between two requests."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from intarsia.model.towers.user_tower import UserTower
from intarsia.serving.engine import commands
from intarsia.serving.engine.batch.step import WEIGHTS_TAG
from intarsia.serving.engine.client import EngineClient
from intarsia.serving.inputs.multimodal.encoders.on_host import HostEncoder
from intarsia.serving.inputs.multimodal.registry import MultiModalRegistry
from intarsia.serving.pooling.sentence_model import SentenceModel
from intarsia.serving.pooling.served_head import ServedHead
from intarsia.serving.thread_pools.cancellable import check_cancelled, committing, stepping_aside
from intarsia.serving.thread_pools.waiting import PatientLock
from intarsia.serving.types.errors import AsleepError, InputError
from intarsia.serving.updates.adapter_reader import AdapterReader
from intarsia.serving.updates.model_update import ModelUpdate
from intarsia.serving.updates.rounding import RoundingCheck
from intarsia.serving.worker.startup.bootstrap import Setup
from intarsia.serving.worker.weight_writes import Finish, ReplaceTower, Write

PAUSE_MODES = ("abort", "wait", "keep")
_POLL_SECONDS = 0.005
_ENCODER_PATIENCE_SECONDS = 10  # An update lets earlier requests wait this long for an encoder on the host.


class Control:
    """Pauses and resumes an engine, empties its caches, and updates its weights.

    Its methods block, and any thread may call them. One whose caller has left makes no further change.
    """

    def __init__(
        self,
        engine: EngineClient,
        setup: Setup,
        multimodal: MultiModalRegistry,
        adapters: AdapterReader,
        sentence_model: SentenceModel,
        head: ServedHead | None,
    ) -> None:
        self.is_paused = False
        self._engine = engine
        self._setup = setup
        self._multimodal = multimodal
        self._adapters = adapters
        self._sentence_model = sentence_model
        self._head = head
        self._rounding = RoundingCheck(setup.model, setup.read_tensor)
        self.one_update = PatientLock("an update")
        self._one_pause = PatientLock("a pause")

    def pause(self, mode: str, clear_cache: bool) -> None:
        check_mode(mode)
        self._set_paused(True, commands.Pause(mode))
        with stepping_aside():
            wait_for(self._engine, commands.IsDrained())
        if clear_cache:
            self._reset(restarts_running=True)

    def resume(self) -> None:
        self._set_paused(False, commands.Resume())

    def reset_caches(self) -> None:
        """Makes sure that no later prompt reuses pages or encoded rows. Running requests go on."""
        self._reset(restarts_running=False)

    def update_weights(self, source: Any, encoder: str | None) -> None:
        with self.one_update:
            check_cancelled()
            if WEIGHTS_TAG in self._engine.sleeping:
                raise AsleepError('The weights are asleep. Call wake_up with the tag "weights" first.')
            if encoder is None:
                self._update_model(source)
            else:
                self._update_encoder(encoder, source)

    def _set_paused(self, is_paused: bool, command: commands.Pause | commands.Resume) -> None:
        with self._one_pause, committing():
            self._engine.control(command)
            self.is_paused = is_paused

    def _reset(self, restarts_running: bool) -> None:
        def forget_rows() -> None:
            for own in self._multimodal.host_encoders:
                own.forget_rows()

        with committing():
            self._engine.control(commands.ResetCaches(forget_rows, restarts_running))

    def _update_model(self, source: Any) -> None:
        with _refusing():
            update = ModelUpdate(source, self._setup, self._sentence_model, self._head)

        def update_host() -> None:
            if self._head:
                self._head.update(update.head_weights)
            self._adapters.model_updated({*update.changed, *update.head_weights}, update.files)

        self._write(update.writes(), check=update.check_unchanged, then=update_host)
        update.check_rounding(self._rounding)

    def _update_encoder(self, name: str, source: Any) -> None:
        if name not in self._multimodal.encoders:
            names = ", ".join(self._multimodal.encoders) or "none"
            raise InputError(f"encoder names no encoder that is loaded; these are: {names}.", "encoder")
        own = self._multimodal.encoders[name]
        if isinstance(own, HostEncoder):
            with _refusing():
                apply = own.checked_update(source)
            self._write([], then=apply)
            return
        [tower] = (one for one in self._setup.model.towers if isinstance(one, UserTower) and one.name == name)
        with _refusing():
            weights = tower.checked_weights(source)
        self._write([ReplaceTower(name, weights), Finish()])

    def _write(
        self, writes: Iterable[Write], check: Callable[[], None] = lambda: None, then: Callable[[], None] = lambda: None
    ) -> None:
        """Holds new requests back until the running ones have finished, and then makes the update.

        That takes one turn of the engine's thread, so nothing sees half of it, even if the caller is interrupted.
        """
        self._wait_for_host_encoders()
        try:
            self._engine.control(commands.BeginUpdate())
            is_written = False
            while not is_written:  # An encoder on the host may let a request go on at the last moment.
                wait_for(self._engine, commands.IsIdle())
                with _refusing():
                    check()
                with committing():
                    is_written = self._engine.control(commands.WriteWeights(writes, then))
        finally:
            self._engine.control(commands.EndUpdate())

    def _wait_for_host_encoders(self) -> None:
        """Gives the submitted requests that need an encoder on the host some time to begin, while all others go on.

        One that has not begun by then runs on the new weights, so that a hung encoder cannot hold up the update.
        """
        if not self._multimodal.host_encoders:
            return
        deadline = time.monotonic() + _ENCODER_PATIENCE_SECONDS
        earlier = self._engine.control(commands.FindAwaitingEncoders())
        while earlier and time.monotonic() < deadline:
            _sleep_unless_cancelled()
            earlier = self._engine.control(commands.FindAwaitingEncoders(among=earlier))


def wait_for(engine: EngineClient, condition: commands.Command[bool]) -> None:
    while not engine.control(condition):
        _sleep_unless_cancelled()


def _sleep_unless_cancelled() -> None:
    time.sleep(_POLL_SECONDS)
    check_cancelled()


def check_mode(mode: str) -> None:
    if mode not in PAUSE_MODES:
        raise InputError(f"mode must be one of {', '.join(PAUSE_MODES)}.", "mode")


def check_pause_options(unknown: Iterable[str]) -> None:
    """Refuses options that a pause does not have. A client that asks to wait in another way must not get an abort."""
    for name in unknown:
        raise InputError(f'{name:.64} is no option of a pause. To let running requests finish, use mode="wait".', name)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"The update is refused, and the old weights stay. {error}", "source") from None
