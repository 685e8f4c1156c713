"""Keeps the books of recurrent state: where each sequence reads and writes it, and the prefix cache's snapshots of it.

The device has a pool of entries: first one for each slot, then the snapshots. A state is as large as thousands of
positions of KV cache, so it is kept only where a later prompt is likely to branch off:

- near the end of the prompt, for a repeat or a next turn;
- at the end of the last spans, for another question about the same rows;
- where the KV cache matched further than any snapshot, which shows a shared prefix;
- at the last page that was generated. Each of those replaces the one before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.batch.limits import SNAPSHOTS_PER_STEP, Limits
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import NO_STATE
from intarsia.serving.engine.kv_cache.page_pool import PagePool
from intarsia.serving.engine.request.prompt import Prompt

# Chat templates end a prompt with a few tokens, such as <think>, that the next turn's history lacks.
_TEMPLATE_TAIL = 4
_LAST_SPANS = 2


@dataclass
class _Snapshots:
    """The snapshots of one slot. A position counts the tokens that a state has seen, and is at the end of a page."""

    due: list[int] = field(default_factory=list)  # These positions lie within the prompt.
    prompt_len: int = 0
    unpublished: dict[int, int] = field(default_factory=dict)  # A step in flight is writing these, by position.
    last_generated: bytes | None = None  # This is the key of the latest snapshot of the output.


class StateCache:
    def __init__(self, limits: Limits) -> None:
        self.pool = PagePool(limits.state_snapshots)
        self._page_size = limits.page_size
        self._first_snapshot = limits.slots
        # Each slot's next step starts from this entry. A snapshot there is held until that step is planned.
        self._source = np.full(limits.slots, NO_STATE, np.int32)
        self._snapshots = [_Snapshots() for _ in range(limits.slots)]

    def has(self, key: bytes) -> bool:
        return self.pool.find(key) is not None

    def attach(self, slot: int, prompt: Prompt, hit_key: bytes | None, hit_length: int, matched_length: int) -> None:
        """Starts a slot from the snapshot under `hit_key`, or from zeros."""
        snapshot = self.pool.find(hit_key)
        if snapshot is not None:
            self._start_from(slot, snapshot)
        self.plan_snapshots(slot, prompt, hit_length, matched_length)

    def plan_snapshots(self, slot: int, prompt: Prompt, computed: int, matched_length: int = 0) -> None:
        span_ends = (span.end for span in prompt.spans[-_LAST_SPANS:])
        wanted = [prompt.given_length - _TEMPLATE_TAIL, matched_length, *span_ends]
        # No hit includes the last position.
        positions = {self._page_start(min(position, prompt.given_length - 1)) for position in wanted}
        self._snapshots[slot].due = sorted(at for at in positions if at > computed)
        self._snapshots[slot].prompt_len = len(prompt)

    def fork(self, parent: int, slot: int) -> tuple[int, int]:
        """Starts a slot where another stands. Returns the entries to copy from and to, which may be the same."""
        self._snapshots[slot] = _Snapshots(prompt_len=self._snapshots[parent].prompt_len)
        if self._source[parent] >= self._first_snapshot:
            self._start_from(slot, int(self._source[parent]) - self._first_snapshot)
            return slot, slot
        self._source[slot] = slot
        return parent, slot

    def coming_positions(self, slot: int) -> list[int]:
        """Lists the positions of its prompt at which the slot has yet to publish a snapshot."""
        return [*self._snapshots[slot].due, *self._snapshots[slot].unpublished]

    def route(
        self, batch: SchedulerOutput, may_publish: np.ndarray
    ) -> tuple[Int[np.ndarray, " seqs"], Int[np.ndarray, " tokens"]]:
        """Returns the entry that each sequence starts from, and the one that each token writes. Call it once a step.

        It routes no state after a tentative position, and takes no snapshot where the position is unsure.
        """
        reads = self._source[batch.slots]
        self._source[batch.slots] = batch.slots
        ends = batch.settled_ends
        offsets = batch.offsets
        writes = np.full(batch.token_count, NO_STATE, np.int32)
        writes[offsets + ends - 1] = batch.slots

        fills_a_page = ends // self._page_size > batch.starts // self._page_size
        room = SNAPSHOTS_PER_STEP - int((batch.ends - ends).sum())
        for index in np.flatnonzero(fills_a_page & may_publish[batch.slots] & ~batch.is_unsure).tolist():
            slot = int(batch.slots[index])
            end = int(ends[index])
            for position in self._take_due(slot, int(batch.starts[index]), end):
                if not self.pool.available or (position < end and not room):
                    continue
                snapshot = self.pool.allocate()
                self._snapshots[slot].unpublished[position] = snapshot
                writes[offsets[index] + position - 1] = self._first_snapshot + snapshot
                if position == end:  # It takes the place of the write to the slot's own entry.
                    self._start_from(slot, snapshot)
                else:
                    room -= 1
        # These are released only now, so that no sequence of this step writes what another reads.
        self.pool.release((reads[reads >= self._first_snapshot] - self._first_snapshot).tolist())
        return reads, writes

    def add_snapshot(self, slot: int, position: int) -> int | None:
        """Returns the entry into which the caller is to copy the state at a position, or None if there is no room."""
        if not self.pool.available:
            return None
        snapshot = self._snapshots[slot].unpublished[position] = self.pool.allocate()
        return self._first_snapshot + snapshot

    def commit(self, slot: int, keys: Sequence[bytes], end: int) -> None:
        """Publishes the snapshots up to `end`. Without keys, it only lets go of them."""
        own = self._snapshots[slot]
        for position in [position for position in own.unpublished if position <= end]:
            snapshot = own.unpublished.pop(position)
            key = keys[position // self._page_size - 1] if keys else None
            if key is not None and not self.has(key):
                self.pool.publish(snapshot, key)
                if position >= own.prompt_len:
                    self.forget(slot)
                    own.last_generated = key
            self.pool.release([snapshot])

    def forget(self, slot: int) -> None:
        """Takes the slot's last generated snapshot out of the prefix cache."""
        snapshot = self.pool.find(self._snapshots[slot].last_generated)
        if snapshot is not None:
            self.pool.forget([snapshot])

    def free(self, slot: int) -> None:
        self.pool.release(self.held_by(slot))
        self._source[slot] = NO_STATE
        self._snapshots[slot] = _Snapshots()

    def held_by(self, slot: int) -> list[int]:
        held = list(self._snapshots[slot].unpublished.values())
        if self._source[slot] >= self._first_snapshot:
            held.append(int(self._source[slot]) - self._first_snapshot)
        return held

    def _start_from(self, slot: int, snapshot: int) -> None:
        self.pool.share([snapshot])
        self._source[slot] = self._first_snapshot + snapshot

    def _take_due(self, slot: int, start: int, end: int) -> list[int]:
        own = self._snapshots[slot]
        due = [position for position in own.due if position <= end]
        del own.due[: len(due)]
        last_page_end = self._page_start(end)
        if last_page_end >= own.prompt_len and last_page_end > start:
            due.append(last_page_end)
        return due

    def _page_start(self, position: int) -> int:
        return position // self._page_size * self._page_size
