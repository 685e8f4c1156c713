"""Decides what each step computes. It deals in counts and pages only, never in tokens or rows."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from intarsia.serving.engine.encoder_cache import EncoderCache
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.pages import PagePool
from intarsia.serving.engine.request import Request


class Chunk(NamedTuple):
    """Positions `start:end` of what the host already knows of a request."""

    request: Request
    slot: int
    start: int
    end: int
    is_first: bool
    guesses: int = 0  # how many of the last positions hold guessed tokens


@dataclass(frozen=True)
class Plan:
    """A step's sequences: first the decodes, each of one token that the device sampled, then the `chunks`."""

    requests: Shaped[np.ndarray, " seqs"]
    slots: Int[np.ndarray, " seqs"]
    starts: Int[np.ndarray, " seqs"]
    ends: Int[np.ndarray, " seqs"]
    chunks: list[Chunk]


class Scheduler:
    """First come, first served. Counts advance when a step is planned, not when it ends.

    The device runs steps in order, so a page or slot may be handed on while a step that uses it is in flight.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.encoded = EncoderCache(limits)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, int] = {}  # to its slot, oldest first
        self.preemptions = 0
        self._free_slots = list(reversed(range(limits.slots)))
        self._prefilling: dict[Request, int] = {}  # until the step with its last chunk has ended
        self._unbegun: set[Request] = set()  # admitted, and waiting for an encoder or a larger budget
        self._unpublished: set[Request] = set()  # running since before the prefix cache was reset
        self._decodes_were_held = False

        # By slot.
        self.occupant = np.full(limits.slots, None, object)
        self.page_table = np.zeros((limits.slots, limits.pages_per_request), np.int32)
        self.known = np.zeros(limits.slots, np.int64)  # positions to prefill: prompt and earlier output
        self._computed = np.zeros(limits.slots, np.int64)
        self.final = np.zeros(limits.slots, np.int64)  # positions computed at max_tokens; 0 in a free slot
        self._page_count = np.zeros(limits.slots, np.int64)
        self.adapter = np.full(limits.slots, -1, np.int32)  # its place on the device
        self._adapter_keys = [b""] * limits.adapter_slots

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        self._prefilling.pop(request, None)
        self._unbegun.discard(request)
        self._unpublished.discard(request)
        if (slot := self.running.pop(request, None)) is not None:
            self.pool.release(self.pages_of(slot))
            self.occupant[slot], self.final[slot], self._page_count[slot] = None, 0, 0
            self._free_slots.append(slot)

    def reset_prefix_cache(self) -> None:
        """Running requests keep their pages, but publish no more: those would rest on what was computed before."""
        self.pool.forget(range(self.pool.size))
        self._unpublished = set(self.running)

    def pages_of(self, slot: int) -> list[int]:
        return self.page_table[slot, : self._page_count[slot]].tolist()

    def cached_pages(self, request: Request) -> list[int]:
        """The prefix hit, trimmed so that it never splits a bidirectional span."""
        pages, size = self.pool.find(self._reusable_keys(request)), self.limits.page_size
        while (cut := request.prompt.cut_before(len(pages) * size)) < len(pages) * size:
            del pages[cut // size :]
        return pages

    def schedule(self) -> Plan | None:
        """None if there are no positions to compute. Even then, `encoded.calls` may hold work."""
        self.encoded.begin_step()
        preemptions = self.preemptions
        decodes = self._make_room_for_span(self._schedule_decodes())
        budget = self.limits.token_budget - len(decodes)
        # A request that was just preempted may still have a token in flight, and memory is short anyway.
        chunks = self._schedule_chunks(budget, may_admit=self.preemptions == preemptions)
        if self.limits.speculation and len(decodes) <= self.limits.speculation.disable_by_batch_size:
            budget -= sum(chunk.end - chunk.start for chunk in chunks)
            guesses = list(self._schedule_guesses(decodes, budget))
            decodes, chunks = np.setdiff1d(decodes, [chunk.slot for chunk in guesses]), guesses + chunks
        if not chunks and not len(decodes):
            return None
        slots = np.concatenate([decodes, np.array([chunk.slot for chunk in chunks], np.int64)])
        starts = self._computed[slots]
        ends = starts + 1
        ends[len(decodes) :] = [chunk.end for chunk in chunks]
        self._computed[slots] = ends
        return Plan(self.occupant[slots], slots, starts, ends, chunks)

    def step_ended(self, plan: Plan) -> None:
        """Offers the pages that the step filled to later prompts."""
        ends = plan.ends.copy()
        ends[len(ends) - len(plan.chunks) :] -= np.array([chunk.guesses for chunk in plan.chunks], np.int64)
        for index in np.flatnonzero(ends // self.limits.page_size > plan.starts // self.limits.page_size).tolist():
            self._publish(plan.requests[index], plan.slots[index], plan.starts[index], ends[index])
        for chunk in plan.chunks:
            if chunk.end == self.known[chunk.slot]:
                self._prefilling.pop(chunk.request, None)

    def guesses_checked(self, chunk: Chunk) -> None:
        """Takes back the positions of those that were wrong."""
        chunk.request.guessed = []
        if self.occupant[chunk.slot] is chunk.request:
            self._computed[chunk.slot] = end = chunk.request.length - 1
            self._publish(chunk.request, chunk.slot, chunk.start + 1, end)

    def _publish(self, request: Request, slot: int, start: int, end: int) -> None:
        if request.page_keys and self.occupant[slot] is request and request not in self._unpublished:
            keys = request.page_keys.extend(request.output_ids)
            for page in range(start // self.limits.page_size, end // self.limits.page_size):
                self.pool.publish(int(self.page_table[slot, page]), keys[page])

    def _schedule_guesses(self, decodes: Int[np.ndarray, " decodes"], budget: int) -> Iterator[Chunk]:
        """With the budget and the pages that are left over."""
        for slot in decodes.tolist():
            request, start = self.occupant[slot], int(self._computed[slot])
            if request.guesser and request.output_ids:
                room = (self._page_count[slot] + self.pool.available) * self.limits.page_size
                request.guessed = request.guesser.guess(
                    request.output_ids, min(budget, min(room, self.final[slot]) - start - 1)
                )
                budget, end = budget - len(request.guessed), start + 1 + len(request.guessed)
                self._give_pages(
                    slot, self.pool.acquire(max(self.limits.pages_for(end) - self._page_count[slot], 0)) or []
                )
                if request.guessed:
                    yield Chunk(request, slot, start, end, False, len(request.guessed))

    def _schedule_decodes(self) -> Int[np.ndarray, " decodes"]:
        decodes = np.flatnonzero((self._computed >= self.known) & (self._computed < self.final))
        out_of_room = self._computed[decodes] == self._page_count[decodes] * self.limits.page_size
        for slot in decodes[out_of_room].tolist():
            while self.final[slot] and not self.pool.available:
                self._preempt_newest()
            if self.final[slot]:
                self._give_pages(slot, self.pool.acquire(1) or [])
        return decodes[self.final[decodes] > 0]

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
            position = int(self._computed[slot])
            for span, _, _ in request.prompt.overlaps(position, position + 1):
                if span.placement.attends_both_ways:
                    return span.end - position
        return 0

    def _preempt_newest(self) -> None:
        request = next(reversed(self.running))
        self.remove(request)
        self.add(request)
        self.waiting.move_to_end(request, last=False)
        self.preemptions += 1

    def _schedule_chunks(self, budget: int, may_admit: bool) -> list[Chunk]:
        chunks: list[Chunk] = []
        begun = [request for request, slot in self._prefilling.items() if self._computed[slot] < self.known[slot]]
        while budget > 0:
            request = begun.pop(0) if begun else self._admit() if may_admit else None
            if request is None:
                break
            slot = self.running[request]
            start, known = int(self._computed[slot]), int(self.known[slot])
            end = self.encoded.reach(request.prompt, start, request.prompt.cut_before(min(start + budget, known)))
            if end > start:
                chunks.append(Chunk(request, slot, start, end, request in self._unbegun))
                self._unbegun.discard(request)
            # Nothing overtakes a prefill, so only one is ever under way.
            budget = budget - (end - start) if end == known else 0
        return chunks

    def _admit(self) -> Request | None:
        """Starts the next request, if all that it must prefill has room. So only decodes ever run out."""
        if not self.waiting or not self._free_slots:
            return None
        request = next(iter(self.waiting))
        if (adapter := self._place_for(request.adapter.key) if request.adapter else -1) is None:
            return None
        keys, shared = self._reusable_keys(request), self.cached_pages(request)
        if len(shared) < len(keys) and self._is_on_its_way(len(shared), keys[len(shared)]):
            return None
        pages = self.pool.acquire(self.limits.pages_for(request.length) - len(shared), shared)
        if pages is None:
            return None

        del self.waiting[request]
        slot = self.running[request] = self._prefilling[request] = self._free_slots.pop()
        self.occupant[slot], self.adapter[slot] = request, adapter
        self._give_pages(slot, pages)
        self._unbegun.add(request)
        self._computed[slot] = len(shared) * self.limits.page_size
        self.known[slot] = request.length
        self.final[slot] = len(request.prompt) + request.max_tokens - 1
        return request

    def _place_for(self, key: bytes) -> int | None:
        """The adapter's own, an empty one, or one that no running request uses."""
        if key not in self._adapter_keys:
            idle = set(range(len(self._adapter_keys))) - set(self.adapter[self.final > 0].tolist())
            if not idle:
                return None
            self._adapter_keys[min(idle, key=lambda index: bool(self._adapter_keys[index]))] = key
        return self._adapter_keys.index(key)

    def _reusable_keys(self, request: Request) -> list[bytes]:
        """A hit stops before the first position whose output is wanted."""
        if request.page_keys is None:
            return []
        return request.page_keys.extend(request.output_ids)[: request.first_wanted // self.limits.page_size]

    def _is_on_its_way(self, index: int, key: bytes) -> bool:
        """Whether a prefill is about to publish this page: waiting a step or two beats computing it twice."""
        publishers = self._prefilling.keys() - self._unpublished
        return any(other.page_keys and other.page_keys.keys[index : index + 1] == [key] for other in publishers)

    def _give_pages(self, slot: int, pages: list[int]) -> None:
        count = self._page_count[slot]
        self.page_table[slot, count : count + len(pages)] = pages
        self._page_count[slot] += len(pages)
