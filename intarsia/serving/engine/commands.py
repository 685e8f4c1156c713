"""All that `EngineClient.control` can ask of an engine. Each command is a value, and runs between two steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from intarsia.serving.engine.batch.step import BASE_WEIGHTS, LOOK_UP_IDS, SLEEP_TAGS, Call, Sample
from intarsia.serving.engine.core import EngineCore
from intarsia.serving.engine.features.encoders.cache import Encoded
from intarsia.serving.engine.features.encoders.on_device import DeviceEncoders
from intarsia.serving.engine.features.encoders.on_host import has_host_rows
from intarsia.serving.engine.features.hooks import Hooks
from intarsia.serving.engine.features.lora import Adapter, Lora
from intarsia.serving.engine.request.hooks import UsedHooks
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.spans.encoding import Encoding
from intarsia.serving.engine.request.status import RequestStatus
from intarsia.serving.types.errors import AsleepError

Result = TypeVar("Result", covariant=True)

# These are the reasons for which the engine holds new requests back. The end of an update does not end a pause.
_PAUSE = "pause"
_UPDATE = "update"


class Command(Protocol[Result]):
    def run(self, core: EngineCore) -> Result: ...


@dataclass(frozen=True)
class Pause:
    """Holds new requests back. Those that have started are aborted, waited for or kept as they are, by `mode`."""

    mode: str

    def run(self, core: EngineCore) -> None:
        core.hold(_PAUSE)
        if self.mode == "keep":
            core.settle()
            core.is_frozen = True
        elif self.mode == "abort":
            _abort_started(core)


@dataclass(frozen=True)
class IsDrained:
    """Asks whether a pause has nothing left to wait for."""

    def run(self, core: EngineCore) -> bool:
        return _PAUSE not in core.reasons_to_hold or HasOnlyHeldRequests().run(core)


@dataclass(frozen=True)
class HasOnlyHeldRequests:
    """Asks whether all that can finish has finished, including the requests that wait for an encoder on the host."""

    def run(self, core: EngineCore) -> bool:
        if core.is_frozen or core.sleeping:
            return True
        return all(request.status is RequestStatus.PAUSED for request in core.manager.unfinished)


@dataclass(frozen=True)
class Resume:
    def run(self, core: EngineCore) -> None:
        core.is_frozen = False
        core.let_go(_PAUSE)


@dataclass(frozen=True)
class ResetCaches:
    """Makes sure that no later prompt reuses pages or encoded rows. It calls `then` before the next step."""

    then: Callable[[], None] = lambda: None
    restarts_running: bool = False

    def run(self, core: EngineCore) -> None:
        if self.restarts_running:
            core.start_over()
        else:
            core.manager.forget_results()
        self.then()


@dataclass(frozen=True)
class BeginUpdate:
    def run(self, core: EngineCore) -> None:
        core.hold(_UPDATE)


@dataclass(frozen=True)
class IsIdle:
    def run(self, core: EngineCore) -> bool:
        return not core.has_work


@dataclass(frozen=True)
class WriteWeights:
    """Writes new weights and calls `then`, with no step between the two. Returns False if the engine is not idle."""

    writes: Iterable[Any]
    then: Callable[[], None]

    def run(self, core: EngineCore) -> bool:
        if core.has_work:
            return False
        core.write_weights(self.writes)
        self.then()
        for feature in core.features:
            feature.weights_changed()
        return True


@dataclass(frozen=True)
class EndUpdate:
    def run(self, core: EngineCore) -> None:
        core.let_go(_UPDATE)


@dataclass(frozen=True)
class Sleep:
    """Frees the device's memory. Requests that it does not abort are recomputed once the engine is awake."""

    aborts: bool

    def run(self, core: EngineCore) -> None:
        if self.aborts:
            _abort_started(core)
        core.start_over()
        for tag in SLEEP_TAGS:
            if tag not in core.sleeping:
                core.call(Call("sleep", (tag,)))
                core.sleeping |= {tag}
        for feature in core.features:
            feature.weights_changed()  # The device has dropped what it had made from them.


@dataclass(frozen=True)
class WakeUp:
    """Takes back the weights or the cache. Returns False if the device lacks the memory."""

    tag: str

    def run(self, core: EngineCore) -> bool:
        if self.tag in core.sleeping and core.call(Call("wake_up", (self.tag,))):
            core.sleeping -= {self.tag}
        return self.tag not in core.sleeping


@dataclass(frozen=True)
class FindAwaitingEncoders:
    """Lists the requests that need an encoder on the host and have yet to run, of these or else of all."""

    among: Sequence[Request] | None = None

    def run(self, core: EngineCore) -> list[Request]:
        if core.is_frozen or core.sleeping:
            return []
        requests = core.manager.unfinished if self.among is None else self.among
        started = (request for request in requests if request.status is not RequestStatus.PAUSED)
        return [request for request in started if request.cached_tokens is None and has_host_rows(request)]


@dataclass(frozen=True)
class CachedLength:
    """Asks how many of a request's positions the prefix cache has."""

    request: Request

    def run(self, core: EngineCore) -> int:
        return core.manager.look_up(self.request).length


@dataclass(frozen=True)
class LookUp:
    """Asks for the rows of up to `LOOK_UP_IDS` tokens. The result is padded to that many.

    It is None if the adapter must wait for a slot.
    """

    ids: Int[np.ndarray, " tokens"]
    adapter: Adapter | None

    def run(self, core: EngineCore) -> ArrayLike | None:
        weight_set = _weight_set_of(core, self.adapter)
        if weight_set is None:
            return None
        return core.call(Call("look_up", (np.resize(self.ids.astype(np.int32), LOOK_UP_IDS), weight_set)))


@dataclass(frozen=True)
class Encode:
    """Gets the rows of one of an encoding's inputs, from the encoder cache or else from the tower.

    They come in padded pieces. The result is None if the adapter must wait for a slot.
    """

    encoding: Encoding
    index: int
    adapter: Adapter | None
    salt: str | None
    wants_scores: bool  # The cache keeps no scores.

    def run(self, core: EngineCore) -> list[Encoded] | None:
        weight_set = _weight_set_of(core, self.adapter if self.adapter and self.adapter.tower_key else None)
        if weight_set is None:
            return None
        encoders = core.features.find(DeviceEncoders)
        calls = encoders.calls_for_caller(
            self.encoding, self.index, self.adapter, self.salt, weight_set, self.wants_scores
        )
        return [core.call(call) for call in calls]


@dataclass(frozen=True)
class ApplyHead:
    """Asks for the logits of some hidden states. The result is None if the adapter must wait for a slot."""

    sample: Sample  # Its entries have the spare slot.
    hidden: Float[np.ndarray, "entries hidden"]
    adapter: Adapter | None
    hooks: UsedHooks | None

    def run(self, core: EngineCore) -> ArrayLike | None:
        weight_set = _weight_set_of(core, self.adapter if self.adapter and self.adapter.has_own_head else None)
        if weight_set is None:
            return None
        hooks = core.features.find(Hooks)
        hooks.load(self.hooks.on_logits if self.hooks else (), core.manager.limits.spare_slot)
        logits = core.call(Call("logits", (replace(self.sample, weight_set=weight_set), self.hidden)))
        hooks.restore_weights()
        return logits


def _abort_started(core: EngineCore) -> None:
    for request in core.manager.unfinished:
        if request.status is not RequestStatus.PAUSED:
            core.abort(request)


def _weight_set_of(core: EngineCore, adapter: Adapter | None) -> int | None:
    """Loads the adapter if need be. Returns None while running requests hold every adapter slot."""
    if core.sleeping:
        raise AsleepError
    if adapter is None:
        return BASE_WEIGHTS
    lora = core.features.find(Lora)
    return lora.load(adapter) if lora.can_load(adapter) else None
