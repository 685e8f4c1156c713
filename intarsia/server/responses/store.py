"""Remembers responses and their conversations in memory, and forgets the least recently used."""

import pickle
import threading
from typing import Any, NamedTuple

from cachetools import LRUCache

from intarsia.server.errors import ApiError

_ENTRY_BYTES = 512  # beside its contents


class Stored(NamedTuple):
    """As bytes, so that its size is known, and it keeps no request's body alive."""

    response: bytes  # as JSON
    turns: tuple[bytes, ...]  # each a pickled list of messages, which we wrote ourselves

    @property
    def size(self) -> int:
        """Each response counts its whole conversation, since it may outlast the earlier ones."""
        return _ENTRY_BYTES + len(self.response) + sum(map(len, self.turns))

    def messages(self) -> list[dict[str, Any]]:
        return [message for turn in self.turns for message in pickle.loads(turn)]


class ResponseStore:
    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[str, Stored] = LRUCache(max_bytes, lambda stored: stored.size)
        self._lock = threading.Lock()

    def has_room_for(self, size: int) -> bool:
        return size + _ENTRY_BYTES <= self._entries.maxsize

    def put(self, response_id: str, stored: Stored) -> None:
        with self._lock:
            if stored.size <= self._entries.maxsize:
                self._entries[response_id] = stored

    def get(self, response_id: str, param: str = "response_id") -> Stored:
        with self._lock:
            stored = self._entries.get(response_id)
        if stored is None:
            message = (
                f"{param} names no response that is held. It was not stored, or has had to make room for newer ones."
            )
            raise ApiError(404, message, param)
        return stored

    def delete(self, response_id: str) -> None:
        self.get(response_id)
        with self._lock:
            self._entries.pop(response_id, None)
