"""Which LoRA adapter each of the device's adapter slots holds."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from intarsia.serving.engine.step import SetAdapter


@dataclass(eq=False)
class Adapter:
    key: bytes  # a hash of its weights
    weights: Any  # as the device takes them
    vocab_size: int  # the ids that it can read
    has_own_head: bool = False
    tower_key: bytes = b""  # a hash of what it changes in the model's towers; empty if nothing
    files_key: bytes = b""  # a hash of what was stored, whatever it was merged with
    nbytes: int = 0
    base_tensors: frozenset[str] = frozenset()  # those of the model that it was merged with, as DoRA is
    name: str = ""
    is_outdated: bool = False  # set once an update has changed one of those


def digest_of(tree: Any) -> bytes:
    """Of nested lists, tuples and dicts of arrays and plain values."""
    if isinstance(tree, np.ndarray):
        return hashlib.sha256(tree.view(np.uint8).data).digest()
    if isinstance(tree, Mapping):
        return digest_of(list(tree.items()))
    if isinstance(tree, list | tuple):
        return hashlib.sha256(b"".join(map(digest_of, tree))).digest()
    return hashlib.sha256(repr(tree).encode()).digest()


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._assigned: list[bytes | None] = [None] * count
        self._to_upload: dict[int, Adapter] = {}

    def assign(self, adapter: Adapter, in_use: Collection[int]) -> int | None:
        """The adapter's own slot, an empty one, or one that is not in use. None if all are."""
        if adapter.key in self._assigned:
            return self._assigned.index(adapter.key)
        unused = [slot for slot in range(len(self._assigned)) if slot not in in_use]
        if not unused:
            return None
        slot = min(unused, key=lambda slot: self._assigned[slot] is not None)
        self._assigned[slot] = adapter.key
        self._to_upload[slot] = adapter
        return slot

    def slot_of(self, adapter: Adapter) -> int | None:
        return self._assigned.index(adapter.key) if adapter.key in self._assigned else None

    def clear(self) -> None:
        self._assigned = [None] * len(self._assigned)
        self._to_upload.clear()

    def claim_upload(self, slot: int) -> list[SetAdapter]:
        """What the device needs before it uses the slot: its weights, once after it has changed hands."""
        if slot not in self._to_upload:
            return []
        return [SetAdapter(slot, self._to_upload.pop(slot).weights)]
