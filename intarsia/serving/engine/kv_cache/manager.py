"""Gives each slot its KV-cache pages, and keeps the prefix cache. The scheduler speaks to it in positions.

Each KV group has a page table of its own. A group with a sliding window gives its pages back as they leave the window.
They stay in the prefix cache until they are evicted, like those of a request that has ended. Recurrent layers
resume only from a snapshot, which `StateCache` keeps.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.scheduler_output import SchedulerOutput
from intarsia.serving.engine.batch.step import Call
from intarsia.serving.engine.kv_cache.page_pool import PagePool
from intarsia.serving.engine.kv_cache.state_cache import StateCache
from intarsia.serving.engine.request.request import Request


class PrefixHit(NamedTuple):
    length: int  # This counts positions.
    pages: list[list[int]]  # Each KV group has those that the next position can see, which end at `length`.
    usable_keys: list[bytes]  # These are the keys of all the pages that the request could have used.
    matched_length: int  # The KV cache alone would have reached this far, were there no recurrent state.


class CacheManager:
    """The device runs steps in order, so a page may be handed on while a step that uses it is in flight."""

    def __init__(self, limits: Limits, calls: list[Call]) -> None:
        """Keeps `calls`, and appends to it what the device must do before its next step."""
        self._limits = limits
        self._page_size = limits.page_size
        self._windows = limits.kv_windows
        self.pool = PagePool(limits.pages)
        self.states = StateCache(limits) if limits.has_state else None
        # These are by slot. In each group, a slot holds the pages from its first page up to its capacity.
        self.page_table = np.zeros((limits.slots, limits.kv_groups, limits.page_table_width), np.int32)
        self.capacity = np.zeros(limits.slots, np.int64)  # This counts positions.
        self._first_page = np.zeros((limits.slots, limits.kv_groups), np.int64)
        self._may_publish = np.zeros(limits.slots, bool)
        self._calls = calls

    @property
    def usage(self) -> float:
        return 1 - self.pool.available / self.pool.size

    def lookup(self, request: Request, longest: int) -> PrefixHit:
        """Finds the longest cached prefix, up to `longest` positions, from which every kind of layer can resume."""
        keys = request.page_keys.extend(request.output_ids) if request.page_keys else []
        keys = keys[: longest // self._page_size]
        matched = self._longest_kv_hit(request, keys, len(keys))
        count = matched
        while self.states and count and not self.states.has(keys[count - 1]):
            with_snapshot = next((index for index in range(count, 0, -1) if self.states.has(keys[index - 1])), 0)
            count = self._longest_kv_hit(request, keys, with_snapshot)
        length = count * self._page_size
        pages = [
            [self._cached_page(group, key) for key in keys[self._first_visible_page(window, length) : count]]
            for group, window in enumerate(self._windows)
        ]
        return PrefixHit(length, pages, keys, matched * self._page_size)

    def will_publish(self, slot: int, request: Request, hit: PrefixHit, up_to: int) -> bool:
        """Returns True if a running request will publish something by `up_to` that would lengthen another's hit."""
        if not self._may_publish[slot] or request.page_keys is None:
            return False
        ends = [hit.matched_length + self._page_size]
        if self.states:
            ends += self.states.coming_positions(slot)
        for end in ends:
            index = end // self._page_size - 1
            keys = hit.usable_keys[index : index + 1]
            if hit.length < end <= up_to and keys and keys == request.page_keys.keys[index : index + 1]:
                return True
        return False

    def has_pages_for(self, request: Request, hit: PrefixHit, promised: int) -> bool:
        """Returns True if the request's whole prefill fits beside the pages that are promised to others."""
        new_pages = self._limits.pages_for(request.length - hit.length)
        needed = promised
        for window, shared in zip(self._windows, hit.pages, strict=True):
            most_at_once = self._limits.window_pages(window, self._limits.token_budget)
            needed += min(new_pages, most_at_once - len(shared))
            needed += sum(map(self.pool.is_idle, shared))
        return needed <= self.pool.available

    def pages_lacking(self, lengths: Int[np.ndarray, " slots"]) -> int:
        """Counts the pages that all slots together may still take, on their way to these lengths."""
        lacking = np.maximum(-((self.capacity - lengths) // self._page_size), 0)
        most_at_once = (self._limits.window_pages(window, self._limits.token_budget) for window in self._windows)
        return sum(int(np.minimum(lacking, most).sum()) for most in most_at_once)

    def attach(self, slot: int, request: Request, hit: PrefixHit) -> None:
        """Starts a slot on the pages of a prefix hit, which may be empty."""
        end = hit.length // self._page_size
        for group, pages in enumerate(hit.pages):
            self.pool.share(pages)
            self._first_page[slot, group] = end - len(pages)
            self.page_table[slot, group, end - len(pages) : end] = pages
        self.capacity[slot] = hit.length
        self._may_publish[slot] = request.page_keys is not None
        if hit.length:
            self.send_pages(slot)
        if self.states:
            hit_key = hit.usable_keys[end - 1] if end else None
            self.states.attach(slot, request.prompt, hit_key, hit.length, hit.matched_length)

    def can_fork(self, length: int) -> bool:
        """Returns True if there are pages for a copy of the last one, or if that is full and so can be shared."""
        return length % self._page_size == 0 or len(self._windows) <= self.pool.available

    def fork(self, parent: int, slot: int, length: int) -> None:
        """Starts a slot on the `length` positions that another has computed. They share the full pages."""
        full_pages, rest = divmod(length, self._page_size)
        self._first_page[slot] = self._first_page[parent]
        self.page_table[slot, :, :full_pages] = self.page_table[parent, :, :full_pages]
        self.capacity[slot] = full_pages * self._page_size
        self.pool.share(self.pages_of(slot))
        self._may_publish[slot] = self._may_publish[parent]
        self.allocate(slot, length)
        self.send_pages(slot)

        # Where there is nothing to copy, a page or an entry is copied onto itself.
        pages = np.zeros((2, len(self._windows)), np.int32)
        if rest:
            pages = self.page_table[[parent, slot], :, full_pages]
        entries = (slot, slot)
        if self.states:
            entries = self.states.fork(parent, slot)
        self._copy((parent, slot), pages, entries)

    def go_on(self, slot: int, request: Request) -> None:
        """Hands a slot's pages on to a request that begins with the same positions."""
        if self.states:
            self.states.plan_snapshots(slot, request.prompt, request.start)

    def allocate(self, slot: int, length: int) -> bool:
        """Makes room for the slot's positions up to `length`. Returns False, with no change, if pages lack."""
        indices = range(int(self.capacity[slot]) // self._page_size, self._limits.pages_for(length))
        if len(indices) * len(self._windows) > self.pool.available:
            return False
        for index in indices:
            for group in range(len(self._windows)):
                self.page_table[slot, group, index] = self.pool.allocate()
        self.capacity[slot] += len(indices) * self._page_size
        return True

    def reachable_length(self, slot: int) -> int:
        """Returns the greatest length that `allocate` would grant the slot now."""
        return int(self.capacity[slot]) + self.pool.available // len(self._windows) * self._page_size

    def route_states(self, batch: SchedulerOutput) -> tuple[Int[np.ndarray, " seqs"], Int[np.ndarray, " tokens"]]:
        assert self.states
        return self.states.route(batch, self._may_publish)

    def commit(self, slot: int, request: Request, start: int, end: int) -> None:
        """Publishes the pages that positions `start:end` have filled, and slides the windows. They must be final."""
        keys = []
        if request.page_keys and self._may_publish[slot]:
            keys = request.page_keys.extend(request.output_ids)
            for index in range(start // self._page_size, end // self._page_size):
                for group, page in enumerate(self.page_table[slot, :, index].tolist()):
                    self.pool.publish(page, (group, keys[index]))
        if self.states:
            self.states.commit(slot, keys, end)
        for group, window in enumerate(self._windows):
            if window is not None:
                first = self._first_visible_page(window, end)
                self.pool.release(self.page_table[slot, group, self._first_page[slot, group] : first].tolist())
                self._first_page[slot, group] = first

    def commit_draft(self, slot: int, request: Request, start: int, end: int, first_state: int) -> None:
        """Commits a token and the right part of its draft, whose states are in the entries from `first_state` on."""
        page_end = end - end % self._page_size
        if page_end <= start:
            return
        if self.states and self._may_publish[slot] and (snapshot := self.states.add_snapshot(slot, page_end)):
            no_pages = np.zeros((2, len(self._windows)), np.int32)
            self._copy((slot, slot), no_pages, (first_state + page_end - 1 - start, snapshot))
        self.commit(slot, request, start + 1, end)

    def free(self, slot: int) -> None:
        # The last page is to be evicted first, since it is useless without those before it.
        self.pool.release(reversed(self.pages_of(slot)))
        self.capacity[slot] = 0
        self._first_page[slot] = 0
        if self.states:
            self.states.free(slot)

    def forget(self, slot: int) -> None:
        """Takes the slot's pages out of the prefix cache."""
        self.pool.forget(self.pages_of(slot))
        if self.states:
            self.states.forget(slot)

    def reset(self) -> None:
        """Empties the prefix cache. Running requests keep their pages, but publish none that would rest on those."""
        self.pool.forget(range(self.pool.size))
        if self.states:
            self.states.pool.forget(range(self.states.pool.size))
        self._may_publish[:] = False

    def pages_of(self, slot: int) -> list[int]:
        """Lists the slot's pages of all groups, in the order of their positions."""
        by_index = self.page_table[slot, :, : self.capacity[slot] // self._page_size].T
        is_held = np.arange(len(by_index))[:, None] >= self._first_page[slot]
        return by_index[is_held].tolist()

    def send_pages(self, slot: int) -> None:
        self._calls.append(Call("set_pages", (np.int32(slot), self.page_table[slot].copy())))

    def _copy(self, slots: tuple[int, int], pages: Int[np.ndarray, "2 kv_groups"], entries: tuple[int, int]) -> None:
        self._calls.append(Call("fork", (np.array(slots, np.int32), pages, np.array(entries, np.int32))))

    def _longest_kv_hit(self, request: Request, keys: list[bytes], count: int) -> int:
        """Returns how many pages, up to `count`, every KV group can resume from."""
        while (trimmed := self._trim_hit(request, keys, count)) < count:
            count = trimmed
        return count

    def _trim_hit(self, request: Request, keys: list[bytes], count: int) -> int:
        """Returns `count` if a hit of that many pages works, and otherwise the next smaller count that might."""
        length = count * self._page_size
        for group, window in enumerate(self._windows):
            for index in range(self._first_visible_page(window, length), count):
                if self.pool.find((group, keys[index])) is None:
                    return index
        # A hit must not split a bidirectional span, or end before a latent step.
        return request.prompt.resume_before(request.prompt.cut_before(length)) // self._page_size

    def _cached_page(self, group: int, key: bytes) -> int:
        page = self.pool.find((group, key))
        assert page is not None
        return page

    def _first_visible_page(self, window: int | None, position: int) -> int:
        if window is None:
            return 0
        return max(position - window + 1, 0) // self._page_size
