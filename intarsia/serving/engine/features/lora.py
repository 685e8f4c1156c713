"""LoRA: which adapter each of the device's adapter slots holds, and which slot each token uses."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from intarsia.serving.engine.batch.draws import Draws
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import BASE_WEIGHTS, Forward
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.status import RequestStatus
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager

NAME = "lora"
_OUTDATED = "The model's weights were updated after this request's adapter was merged with them. Send it again."


@dataclass(eq=False)
class Adapter:
    key: bytes  # This is a hash of its weights.
    weights: Any  # They are as the device takes them.
    vocab_size: int  # It can read this many ids.
    has_own_head: bool = False
    tower_key: bytes = b""  # This is a hash of what it changes in the model's towers, or empty if nothing.
    files_key: bytes = b""  # This is a hash of what was stored, whatever it was merged with.
    nbytes: int = 0
    base_tensors: frozenset[str] = frozenset()  # It was merged with these tensors of the model, as a DoRA is.
    score_head: Mapping[str, np.ndarray] = field(default_factory=dict)  # These weights replace the score head's.
    name: str = ""
    is_outdated: bool = False  # This is set once an update has changed one of those.


class Lora(Feature):
    """An adapter slot is also the number of the weight set that has the adapter's embedding, head and towers."""

    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager
        self._count = manager.limits.adapter_slots
        self._keys: list[bytes | None] = [None] * self._count  # These are by adapter slot.
        self._by_last_use = list(range(self._count))  # Empty slots come first.
        self._users: Counter[str] = Counter()  # This counts the unfinished requests by their adapter's name.
        self._head = np.full(len(self.slots), BASE_WEIGHTS, np.int32)  # This is each slot's weight set for sampling.

    def can_load(self, adapter: Adapter) -> bool:
        return adapter.key in self._keys or len(self._in_use()) < self._count

    def load(self, adapter: Adapter) -> int:
        """Returns the adapter's slot. If it has none, it is uploaded into the one that was used longest ago."""
        self._touch(self._in_use())
        if adapter.key not in self._keys:
            self._keys[self._by_last_use[0]] = adapter.key
            self._manager.call("set_adapter", self._by_last_use[0], adapter.weights)
        adapter_slot = self._keys.index(adapter.key)
        self._touch([adapter_slot])
        return adapter_slot

    def receive(self, request: Request) -> None:
        if adapter := request.get(Adapter):
            self._users[adapter.name] += 1

    def take_over(self, request: Request) -> bool:
        return self._fail_if_outdated(request)

    def has_room(self, request: Request) -> bool:
        adapter = request.get(Adapter)
        return adapter is None or self.can_load(adapter)

    def competes(self, request: Request, blocked: Request) -> bool:
        """Keeps new users from the adapter slot that has the fewest, so that it comes free in the end."""
        adapter = request.get(Adapter)
        if adapter is None or blocked.get(Adapter) is None:
            return False
        users = np.bincount(self.slots.weight_set[self.is_subscribed], minlength=self._count)
        return adapter.key not in self._keys or adapter.key == self._keys[users.argmin()]

    def attach(self, slot: int, request: Request) -> bool:
        adapter = request.get(Adapter)
        if adapter is None:
            return False
        self.slots.weight_set[slot] = self.load(adapter)
        if adapter.has_own_head:
            self._head[slot] = self.slots.weight_set[slot]
        return True

    def finish(self, request: Request, reason: str) -> None:
        if (adapter := request.get(Adapter)) and request in self._manager.unfinished:
            self._users[adapter.name] -= 1
            if not self._users[adapter.name]:
                del self._users[adapter.name]

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        """Uploads each token's adapter slot plus 1, so that 0 is the base model."""
        count = batch.token_count
        adapter_slots = np.zeros(len(forward.tokens), np.int32)
        adapter_slots[:count] = self.slots.weight_set[forward.tokens["slot"][:count]] + 1
        forward.inputs[NAME] = adapter_slots

    def prepare_sample(self, batch: SchedulerOutput, draws: Draws) -> None:
        draws.heads = self._head

    def detach(self, slot: int) -> None:
        self._head[slot] = BASE_WEIGHTS

    def weights_changed(self) -> None:
        self._keys = [None] * self._count
        for request in self._manager.unfinished:
            self._fail_if_outdated(request)

    def statistics(self) -> dict[str, list[str]]:
        """Names the adapters of the running requests, and those of the waiting ones."""
        if not self._count:
            return {}
        running = Counter(request.features[Adapter].name for request in list(self.subscribers.values()))
        waiting = Counter(dict(self._users)) - running
        return {"running_adapters": sorted(running), "waiting_adapters": sorted(waiting)}

    def _fail_if_outdated(self, request: Request) -> bool:
        adapter = request.get(Adapter)
        if adapter and adapter.is_outdated:
            self._manager.finish(request, "error", _OUTDATED)
        return request.status is RequestStatus.FINISHED

    def _in_use(self) -> set[int]:
        return set(self.slots.weight_set[self.is_subscribed].tolist())

    def _touch(self, adapter_slots: Collection[int]) -> None:
        """Makes these slots the last to be given away."""
        self._by_last_use.sort(key=lambda adapter_slot: adapter_slot in adapter_slots)
