"""Has a drafter on the device make the draft tokens, which the host then need not see."""

from collections.abc import Mapping

import numpy as np

from intarsia.serving.engine.batch.step import SAMPLER_ENTRY, as_words, drafted_id
from intarsia.serving.engine.features.spec_decode.proposer import Proposer
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.sched.manager import RequestManager

# A pass of the drafter has one of these for each slot. Its `depth` counts the passes before it in the same draft.
DRAFT_ENTRY = np.dtype(
    [
        *SAMPLER_ENTRY.descr,
        ("position", "i4"),  # The slot's last token lies here.
        ("is_unsure", "i4"),  # If set, the position and the index count the slot's last draft as right.
        ("rotary_offset", "i4"),
    ]
)


class DeviceProposer(Proposer):
    def __init__(self, manager: RequestManager) -> None:
        assert manager.limits.speculation
        self._manager = manager
        self._limits = manager.limits
        self._config = manager.limits.speculation
        self._sent_capacity = np.zeros(manager.limits.slots, np.int64)  # The device has the slot's pages up to here.

    def attach(self, slot: int, request: Request) -> None:
        self._sent_capacity[slot] = 0

    def positions_written(self, count: int) -> int:
        return max(1 + count, self._limits.draft_block)

    def draft(self, slot: int, request: Request, count: int) -> list[int]:
        return [drafted_id(depth) for depth in range(count)]

    def launch(self, drafts: Mapping[int, list[int]]) -> None:
        table = self._manager.slots
        slots = np.array(list(drafts))
        self._send_new_pages(slots)
        entries = np.zeros(len(slots), DRAFT_ENTRY)
        entries[list(SAMPLER_ENTRY.names or ())] = table.sampler_entry[slots]
        entries["position"] = table.computed[slots]
        entries["index"] = table.computed[slots] + 1 - table.prompt_len[slots]
        entries["is_unsure"] = table.is_unsure[slots]
        entries["rotary_offset"] = table.rotary_offset[slots]
        if self._config.draft_sample_method == "greedy":
            entries["temperature"] = 0

        counts = np.array([len(draft) for draft in drafts.values()])
        for depth in range(counts.max() if self._limits.draft_block == 1 else 1):
            due = entries[counts > depth]
            due["depth"] = depth
            padded = np.zeros(self._limits.draft_buckets.fit(len(due)), DRAFT_ENTRY)
            padded[: len(due)] = due
            self._manager.call("draft", as_words(padded))

    def _send_new_pages(self, slots: np.ndarray) -> None:
        """Sends the pages that the drafter is about to write to, since no token of the backbone has named them yet."""
        cache = self._manager.cache
        for slot in slots[cache.capacity[slots] > self._sent_capacity[slots]].tolist():
            cache.send_pages(slot)
        self._sent_capacity[slots] = cache.capacity[slots]
