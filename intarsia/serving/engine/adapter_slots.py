"""Which LoRA adapter each of the device's adapter slots holds."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Adapter:
    key: bytes  # a hash of its weights
    factors: Sequence[Sequence[np.ndarray]]  # for each projection its A and B, as the device takes them

    @classmethod
    def of(cls, factors: Sequence[Sequence[np.ndarray]]) -> "Adapter":
        key = hashlib.sha256()
        for pair in factors:
            for array in pair:
                key.update(array.view(np.uint8).data)
        return cls(key.digest(), factors)


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._assigned: list[bytes | None] = [None] * count
        self._uploaded: list[bytes | None] = [None] * count

    def assign(self, adapter: Adapter, in_use: Collection[int]) -> int | None:
        """The adapter's own slot, an empty one, or one that is not in use. None if all are."""
        if adapter.key in self._assigned:
            return self._assigned.index(adapter.key)
        unused = [slot for slot in range(len(self._assigned)) if slot not in in_use]
        if not unused:
            return None
        slot = min(unused, key=lambda slot: self._assigned[slot] is not None)
        self._assigned[slot] = adapter.key
        return slot

    def claim_upload(self, slot: int) -> bool:
        """True once after the slot has changed hands. The caller then sends the weights."""
        is_stale = self._uploaded[slot] != self._assigned[slot]
        self._uploaded[slot] = self._assigned[slot]
        return is_stale
