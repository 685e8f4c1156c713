"""Gives each slot its KV-cache pages, and keeps the prefix cache. The scheduler speaks to it in positions.

Each KV group has a page table of its own. A group with a sliding window gives its pages back as they leave the window.
They stay in the prefix cache until they are evicted, like those of a request that has ended.
"""

from typing import NamedTuple

import numpy as np

from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.page_pool import PagePool
from intarsia.serving.engine.request import Request


class PrefixHit(NamedTuple):
    length: int  # in positions
    pages: list[list[int]]  # by KV group: those that the next position can see, which end at `length`
    missing_key: bytes | None  # of the page after it, if the request could have used that too


class CacheManager:
    """The device runs steps in order, so a page may be handed on while a step that uses it is in flight."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._page_size = limits.page_size
        self._windows = limits.kv_windows
        self.pool = PagePool(limits.pages)
        # By slot. In each group, a slot holds the pages from its first page up to its capacity.
        self.page_table = np.zeros((limits.slots, limits.kv_groups, limits.page_table_width), np.int32)
        self.capacity = np.zeros(limits.slots, np.int64)  # in positions
        self._first_page = np.zeros((limits.slots, limits.kv_groups), np.int64)
        self._may_publish = np.zeros(limits.slots, bool)

    @property
    def usage(self) -> float:
        return 1 - self.pool.available / self.pool.size

    def lookup(self, request: Request) -> PrefixHit:
        """The longest cached prefix from which every KV group can resume."""
        keys = request.page_keys.extend(request.output_ids) if request.page_keys else []
        # A hit stops before the first position whose output is wanted.
        usable = min(len(keys), request.first_wanted // self._page_size)
        count = usable
        while (trimmed := self._trim_hit(request, keys, count)) < count:
            count = trimmed
        length = count * self._page_size
        pages = [
            [self._cached_page(group, key) for key in keys[self._first_visible_page(window, length) : count]]
            for group, window in enumerate(self._windows)
        ]
        return PrefixHit(length, pages, keys[count] if count < usable else None)

    def will_publish(self, slot: int, request: Request, hit: PrefixHit) -> bool:
        """Whether this running request is to publish the page that follows another's hit."""
        if hit.missing_key is None or not self._may_publish[slot] or request.page_keys is None:
            return False
        index = hit.length // self._page_size
        return request.page_keys.keys[index : index + 1] == [hit.missing_key]

    def has_room_for(self, request: Request, hit: PrefixHit) -> bool:
        """Whether its whole prefill fits, if no other request takes a page meanwhile."""
        new_pages = self._limits.pages_for(request.length - hit.length)
        needed = 0
        for window, shared in zip(self._windows, hit.pages, strict=True):
            most_at_once = self._limits.window_pages(window, self._limits.token_budget)
            needed += min(new_pages, most_at_once - len(shared))
            needed += sum(map(self.pool.is_idle, shared))
        return needed <= self.pool.available

    def attach(self, slot: int, hit: PrefixHit) -> None:
        """Starts a slot on the pages of a prefix hit, which may be empty."""
        end = hit.length // self._page_size
        for group, pages in enumerate(hit.pages):
            self.pool.share(pages)
            self._first_page[slot, group] = end - len(pages)
            self.page_table[slot, group, end - len(pages) : end] = pages
        self.capacity[slot] = hit.length
        self._may_publish[slot] = True

    def allocate(self, slot: int, length: int) -> bool:
        """Makes room for the slot's positions up to `length`. False, with no change, if too few pages are left."""
        indices = range(int(self.capacity[slot]) // self._page_size, self._limits.pages_for(length))
        if len(indices) * len(self._windows) > self.pool.available:
            return False
        for index in indices:
            for group in range(len(self._windows)):
                self.page_table[slot, group, index] = self.pool.allocate()
        self.capacity[slot] += len(indices) * self._page_size
        return True

    def reachable_length(self, slot: int) -> int:
        """The most that `allocate` would grant now."""
        return int(self.capacity[slot]) + self.pool.available // len(self._windows) * self._page_size

    def commit(self, slot: int, request: Request, start: int, end: int) -> None:
        """Positions `start:end` are final: publishes the pages that they filled, and slides the windows."""
        if request.page_keys and self._may_publish[slot]:
            keys = request.page_keys.extend(request.output_ids)
            for index in range(start // self._page_size, end // self._page_size):
                for group, page in enumerate(self.page_table[slot, :, index].tolist()):
                    self.pool.publish(page, (group, keys[index]))
        for group, window in enumerate(self._windows):
            if window is not None:
                first = self._first_visible_page(window, end)
                self.pool.release(self.page_table[slot, group, self._first_page[slot, group] : first].tolist())
                self._first_page[slot, group] = first

    def free(self, slot: int) -> None:
        # Last page first: it is the first to be evicted, since it is useless without those before it.
        self.pool.release(reversed(self.pages_of(slot)))
        self.capacity[slot] = 0
        self._first_page[slot] = 0

    def forget(self, slot: int) -> None:
        """Takes the slot's pages out of the prefix cache."""
        self.pool.forget(self.pages_of(slot))

    def reset(self) -> None:
        """Running requests keep their pages, but publish no more: those would rest on what was computed before."""
        self.pool.forget(range(self.pool.size))
        self._may_publish[:] = False

    def pages_of(self, slot: int) -> list[int]:
        """Of all groups, in the order of their positions."""
        by_index = self.page_table[slot, :, : self.capacity[slot] // self._page_size].T
        is_held = np.arange(len(by_index))[:, None] >= self._first_page[slot]
        return by_index[is_held].tolist()

    def _trim_hit(self, request: Request, keys: list[bytes], count: int) -> int:
        """`count` if a hit of that many pages works. Otherwise the next smaller count that might."""
        length = count * self._page_size
        for group, window in enumerate(self._windows):
            for index in range(self._first_visible_page(window, length), count):
                if self.pool.find((group, keys[index])) is None:
                    return index
        # A hit must not split a bidirectional span.
        return request.prompt.cut_before(length) // self._page_size

    def _cached_page(self, group: int, key: bytes) -> int:
        page = self.pool.find((group, key))
        assert page is not None
        return page

    def _first_visible_page(self, window: int | None, position: int) -> int:
        if window is None:
            return 0
        return max(position - window + 1, 0) // self._page_size
