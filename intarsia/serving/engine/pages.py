"""The pool of KV-cache pages, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


class PagePool:
    """A page is in use, free, or idle: unused, but still holding content that a later prompt may share."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._free = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest run of leading keys that is cached."""
        return [self._page_of[key] for key in takewhile(self._page_of.__contains__, keys)]

    def acquire(self, fresh: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The `shared` pages followed by `fresh` new ones; or None, with nothing changed, if too few are left."""
        if fresh + sum(page in self._idle for page in shared) > self.available:
            return None
        pages = list(shared)
        for page in shared:
            self._idle.pop(page, None)
        for _ in range(fresh):
            if not self._free:
                self.forget([next(iter(self._idle))])
            pages.append(self._free.pop())
        for page in pages:
            self._users[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: it is the first to be evicted, since it is useless without those before it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page] == 0 and page in self._key_of:
                self._idle[page] = None
            elif self._users[page] == 0:
                self._free.append(page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self, pages: Iterable[int]) -> None:
        """Takes these pages out of the prefix cache. Whoever is using one keeps it."""
        for page in pages:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]
            if page in self._idle:
                del self._idle[page]
                self._free.append(page)
