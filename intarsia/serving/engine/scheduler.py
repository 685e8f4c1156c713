"""Spends each step's token budget. It deals in counts of positions, never in tokens, rows or pages."""

from collections import OrderedDict

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.adapter_slots import AdapterSlots
from intarsia.serving.engine.cache_manager import CacheManager, PrefixHit
from intarsia.serving.engine.encoder_cache import EncoderCache
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.parked import ParkedRequests
from intarsia.serving.engine.plan import Chunk, Plan
from intarsia.serving.engine.request import Request
from intarsia.serving.engine.slots import SlotTable
from intarsia.serving.engine.step import NO_ADAPTER


class Scheduler:
    """First come, first served: decodes first, then the prefill under way, then new requests."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.slots = SlotTable(limits)
        self.cache = CacheManager(limits)
        self.encoder_cache = EncoderCache(limits)
        self.adapters = AdapterSlots(limits.adapter_slots)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.parked = ParkedRequests()
        self.running: dict[Request, int] = {}  # to its slot, oldest first
        self.preemptions = 0
        self._prefilling: dict[Request, int] = {}  # until the step with its last chunk has ended
        self._decodes_were_held = False

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def put_first(self, request: Request) -> None:
        """For one that has had its turn before, and was preempted or parked."""
        self.remove(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)

    def holds(self, request: Request) -> bool:
        return request in self.running or request in self.waiting or request in self.parked.requests

    @property
    def waiting_count(self) -> int:
        return len(self.waiting) + len(self.parked.requests)

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        self.parked.requests.discard(request)
        self._prefilling.pop(request, None)
        slot = self.running.pop(request, None)
        if slot is not None:
            self.cache.free(slot)
            self.slots.release(slot)

    def schedule(self) -> Plan | None:
        """None if there are no positions to compute. Even then, the encoder cache may have calls to make."""
        self.encoder_cache.begin_step()
        preemptions_before = self.preemptions
        decodes = self._make_room_for_span(self._schedule_decodes())
        # A request that was just preempted may still have a token in flight, and memory is short anyway.
        may_admit = self.preemptions == preemptions_before
        budget = self.limits.token_budget - len(decodes) - int(self.slots.to_replay[decodes].sum())
        chunks = self._schedule_chunks(budget, may_admit)
        if not chunks and not len(decodes):
            return None
        plan = Plan.of(self.slots, decodes, self.slots.computed[decodes], chunks)
        self.slots.computed[plan.slots] = plan.ends
        return plan

    def step_ended(self, plan: Plan) -> None:
        """Commits what the step computed, apart from draft tokens."""
        ends = plan.ends - plan.draft_counts() if plan.chunks else plan.ends
        filled_a_page = ends // self.limits.page_size > plan.starts // self.limits.page_size
        for index in np.flatnonzero(filled_a_page).tolist():
            request = plan.requests[index]
            slot = int(plan.slots[index])
            if self.slots.request[slot] is request:  # it may have ended or been preempted since
                self.cache.commit(slot, request, int(plan.starts[index]), int(ends[index]))
        for chunk in plan.chunks:
            if chunk.end == self.slots.prefill_len[chunk.slot]:
                self._prefilling.pop(chunk.request, None)

    def _schedule_decodes(self) -> Int[np.ndarray, " decodes"]:
        decodes = self.slots.decoding()
        is_full = self.slots.computed[decodes] == self.cache.capacity[decodes]
        for slot in decodes[is_full].tolist():
            length = int(self.slots.computed[slot]) + 1
            while self.slots.is_live[slot] and not self.cache.allocate(slot, length):
                self._preempt_newest()
        return decodes[self.slots.is_live[decodes]]

    def _preempt_newest(self) -> None:
        self.put_first(next(reversed(self.running)))
        self.preemptions += 1

    def _make_room_for_span(self, decodes: Int[np.ndarray, " decodes"]) -> Int[np.ndarray, " kept"]:
        """Holds decodes back if the prefill is at a bidirectional span that does not fit beside them.

        They are never held for two steps in a row, so that a run of such spans cannot starve them.
        """
        room = self.limits.token_budget - self._next_span_length()
        must_hold = len(decodes) > room and not self._decodes_were_held
        self._decodes_were_held = must_hold
        return decodes[:room] if must_hold else decodes

    def _next_span_length(self) -> int:
        """The length of the bidirectional span at which the prefill under way has stopped, or 0."""
        for request, slot in self._prefilling.items():
            position = int(self.slots.computed[slot])
            if span := request.prompt.bidirectional_span_at(position):
                return span.end - position
        return 0

    def _schedule_chunks(self, budget: int, may_admit: bool) -> list[Chunk]:
        chunks = []
        slot = self._prefill_under_way()
        while budget > 0:
            if slot is None and may_admit:
                slot = self._admit()
            if slot is None:
                break
            chunk = self._next_chunk(slot, budget)
            if chunk is None:
                break
            chunks.append(chunk)
            if chunk.end < self.slots.prefill_len[slot]:
                break  # nothing overtakes a prefill, so only one is ever under way
            budget -= chunk.end - chunk.start
            slot = None
        return chunks

    def _prefill_under_way(self) -> int | None:
        for slot in self._prefilling.values():
            if self.slots.computed[slot] < self.slots.prefill_len[slot]:
                return slot
        return None

    def _next_chunk(self, slot: int, budget: int) -> Chunk | None:
        """None if the prefill has to wait: for an encoder, for a larger budget, or for pages."""
        request = self.slots.request[slot]
        start = int(self.slots.computed[slot])
        end = request.prompt.cut_before(min(start + budget, int(self.slots.prefill_len[slot])))
        end = self.encoder_cache.schedule_encoding(request, start, end, int(self.slots.adapter[slot]))
        if end == start or not self.cache.allocate(slot, end):
            return None
        chunk = Chunk(request, slot, start, end, is_first=bool(self.slots.needs_setup[slot]))
        self.slots.needs_setup[slot] = False
        return chunk

    def _admit(self) -> int | None:
        """Gives the next waiting request a slot, if its whole prefill has room."""
        candidate = self._next_with_its_rows() if self.slots.has_free_slot else None
        if candidate is None:
            return None
        request, hit = candidate
        adapter_slot: int | None = NO_ADAPTER
        if request.adapter:
            adapter_slot = self.adapters.assign(request.adapter, self.slots.adapters_in_use())
        if adapter_slot is None:
            return None
        # Waiting a step or two for a page that another prefill is computing beats computing it twice.
        if any(self.cache.will_publish(slot, other, hit) for other, slot in self._prefilling.items()):
            return None
        if not self.cache.has_room_for(request, hit):
            return None

        del self.waiting[request]
        slot = self.slots.occupy(request, hit.length, adapter_slot)
        self.cache.attach(slot, request, hit)
        self.running[request] = slot
        self._prefilling[request] = slot
        return slot

    def _next_with_its_rows(self) -> tuple[Request, PrefixHit] | None:
        while self.waiting:
            request = next(iter(self.waiting))
            hit = self.cache.lookup(request)
            if not self.parked.park_if_lacking_rows(request, hit.length):
                return request, hit
            del self.waiting[request]
        return None
