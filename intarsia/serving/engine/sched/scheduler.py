"""Spends each step's token budget. It deals in counts of positions, and never in tokens, rows or pages."""

from enum import Enum, auto

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.batch.scheduler_output import Chunk, SchedulerOutput
from intarsia.serving.engine.batch.step import SAMPLED
from intarsia.serving.engine.kv_cache.manager import PrefixHit
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.status import RequestStatus
from intarsia.serving.engine.sched.manager import RequestManager

# Admitting takes the host time, which is counted in pages that are looked up. A step stops admitting at this many.
_PAGES_PER_STEP = 4096
_PAGES_PER_REQUEST = 8
_PAGES_PER_BIAS = 128  # Options that are as wide as the vocabulary cost this much more.


class _Admission(Enum):
    RUNS = auto()
    SET_ASIDE = auto()  # It waits for a feature, and its tenant's next request may pass it.
    WAITS = auto()  # It stays first in its queue.


class Scheduler:
    """Decodes go first. Prefills get the rest of the budget, in the order that the policy gives."""

    def __init__(self, manager: RequestManager) -> None:
        self._manager = manager
        self._limits = manager.limits
        self._slots = manager.slots
        self._cache = manager.cache
        self._policy = manager.policy
        self._features = manager.features
        self._decodes_were_held = False
        # Each step resets these. Once a request lacks pages, the step admits no other that could take them.
        self._pages_looked_up = 0
        self._lacks_pages = False

    def schedule(self) -> SchedulerOutput:
        """Plans the next step, and counts its positions as computed."""
        for feature in self._features.active:
            feature.before_schedule()
        self._pages_looked_up = 0
        self._lacks_pages = False
        decodes = self._make_room_for_span(self._schedule_decodes())

        chunks: list[Chunk] = []
        if self._policy.queued or self._manager.prefilling:
            budget = self._limits.token_budget - len(decodes)
            chunks = self._schedule_short_prefills(budget)
            chunks += self._schedule_prefills(budget - sum(chunk.size for chunk in chunks), scheduled=chunks)

        batch = SchedulerOutput(self._slots, decodes, chunks)
        for feature in self._features.active:
            batch = feature.complete_batch(batch)
        self._slots.computed[batch.slots] = batch.ends
        self._slots.decode_id[batch.decodes] = SAMPLED
        if not batch.token_count:
            self._break_deadlock()
        return batch

    def step_ended(self, batch: SchedulerOutput) -> None:
        """Commits what a step has computed, apart from its tentative positions."""
        page_size = self._limits.page_size
        filled_a_page = batch.settled_ends // page_size > batch.starts // page_size
        for index in np.flatnonzero(filled_a_page).tolist():
            request = batch.requests[index]
            slot = int(batch.slots[index])
            if self._slots.request[slot] is request:  # It may have ended or been preempted since.
                self._cache.commit(slot, request, int(batch.starts[index]), int(batch.settled_ends[index]))
        for chunk in batch.chunks:
            if chunk.end == self._slots.last_chunk_end[chunk.slot]:
                self._manager.prefilling.pop(chunk.request, None)

    def _schedule_decodes(self) -> Int[np.ndarray, " decodes"]:
        decodes = self._slots.decoding()
        is_full = self._slots.computed[decodes] == self._cache.capacity[decodes]
        for slot in decodes[is_full].tolist():
            length = int(self._slots.computed[slot]) + 1
            while self._slots.is_live[slot] and not self._manager.allocate(slot, length):
                self._manager.preempt(self._manager.running)
                # This also keeps the victim from starting again while it has a token in flight.
                self._lacks_pages = True
        return decodes[self._slots.is_live[decodes]]

    def _make_room_for_span(self, decodes: Int[np.ndarray, " decodes"]) -> Int[np.ndarray, " kept"]:
        """Holds decodes back if the next prefill is at a bidirectional span that does not fit beside them.

        They are never held for two steps in a row, so that a run of such spans cannot starve them.
        """
        room = self._limits.token_budget - self._next_span_length()
        must_hold = len(decodes) > room and not self._decodes_were_held
        self._decodes_were_held = must_hold
        if must_hold:
            return decodes[:room]
        return decodes

    def _schedule_short_prefills(self, budget: int) -> list[Chunk]:
        """Returns the chunks of the short prompts that the policy lets pass long ones."""
        chunks: list[Chunk] = []
        if not self._may_admit() or self._next_span_length():
            return chunks
        for request in self._policy.short_candidates(self._prefills_under_way(), budget):
            admission = self._admit(request)
            if admission is _Admission.RUNS and (chunk := self._next_chunk(request, request.length)):
                chunks.append(chunk)
                self._policy.charge_passing(request, chunk.size)
            if admission is _Admission.WAITS or not self._may_admit():
                break
        return chunks

    def _schedule_prefills(self, budget: int, scheduled: list[Chunk]) -> list[Chunk]:
        """Returns a chunk for one request after another. No new request overtakes its tenant's unfinished prefill."""
        chunks = []
        has_chunk = {chunk.request for chunk in scheduled}
        under_way = [request for request in self._prefills_under_way() if request not in has_chunk]
        passed_over: set[str] = set()
        candidates = self._policy.candidates(under_way, passed_over, self._may_admit, self._manager.features_have_room)
        while budget > 0 and (request := next(candidates, None)):
            admission = _Admission.RUNS
            if request.status is not RequestStatus.RUNNING:
                admission = self._admit(request)
            if admission is _Admission.WAITS:
                passed_over.add(request.tenant)
            if admission is not _Admission.RUNS:
                continue

            chunk = self._next_chunk(request, budget)
            if chunk:
                chunks.append(chunk)
                budget -= chunk.size
                self._policy.charge(request, chunk.size)
            if chunk is None or chunk.end < self._slots.chunk_end[chunk.slot]:
                passed_over.add(request.tenant)
        return chunks

    def _admit(self, request: Request) -> _Admission:
        """Tries to give a queued request a slot."""
        self._pages_looked_up += _PAGES_PER_REQUEST
        if request.status is RequestStatus.WAITING and not self._manager.features_have_room(request):
            self._manager.block(request)
            return _Admission.SET_ASIDE

        self._pages_looked_up += self._limits.pages_for(request.length) * self._limits.kv_groups
        if request.constraints.adjusts_logits:
            self._pages_looked_up += _PAGES_PER_BIAS
        hit = self._manager.look_up(request)
        if self._manager.await_input(request, hit.length):
            return _Admission.SET_ASIDE
        if self._is_worth_waiting(hit):
            return _Admission.WAITS
        if not self._manager.admit(request, hit):
            self._lacks_pages = True
            return _Admission.WAITS
        return _Admission.RUNS

    def _next_chunk(self, request: Request, budget: int) -> Chunk | None:
        """Returns None if the prefill has to wait: for a feature, for a larger budget, or for pages."""
        slot = self._manager.running[request]
        start = int(self._slots.computed[slot])
        end = request.prompt.cut_before(min(start + budget, int(self._slots.chunk_end[slot])))
        end = self._features.limit_chunk(slot, start, end)
        if end == start:
            return None
        if not self._manager.allocate(slot, end):
            self._lacks_pages = True
            return None
        return Chunk(request, slot, start, end)

    def _break_deadlock(self) -> None:
        """Preempts a prefill if nothing else runs, since each of several may be waiting for the others' pages."""
        stuck = self._prefills_under_way()
        if len(stuck) == len(self._manager.running) > 1 and not self._manager.calls:
            self._manager.preempt(self._manager.running)

    def _may_admit(self) -> bool:
        if self._lacks_pages or self._pages_looked_up >= _PAGES_PER_STEP:
            return False
        return bool(self._manager.retained or self._slots.free_count > 0)

    def _prefills_under_way(self) -> list[Request]:
        """Returns the running requests that are due for a chunk, in the order of their turns."""
        slots = self._slots
        prefilling = self._manager.prefilling.items()
        return self._policy.in_turn([one for one, slot in prefilling if slots.computed[slot] < slots.chunk_end[slot]])

    def _next_span_length(self) -> int:
        """Returns the length of the bidirectional span at which the next prefill has stopped, or 0."""
        for request in self._prefills_under_way()[:1]:
            position = int(self._slots.computed[self._manager.running[request]])
            if span := request.prompt.bidirectional_span_at(position):
                return span.end - position
        return 0

    def _is_worth_waiting(self, hit: PrefixHit) -> bool:
        """Returns True if another prefill is computing the next page. A short wait beats computing it twice."""
        for other, slot in self._manager.prefilling.items():
            end = int(self._slots.chunk_end[slot])
            if self._slots.computed[slot] <= end and self._cache.will_publish(slot, other, hit, up_to=end):
                return True
        return False
