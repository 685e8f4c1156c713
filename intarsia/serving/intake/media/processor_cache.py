"""Keeps prepared media for later requests, which find them by content, or by a uuid in place of the payload."""

import hashlib
import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from intarsia.serving.errors import InputError

Content = TypeVar("Content")
_MAX_BYTES = 2**28
_MAX_UUIDS = 2**17


class ProcessorCache(Generic[Content]):
    """A thread-safe LRU cache in which no cache salt sees another's entries."""

    def __init__(self, max_bytes: int | None = None) -> None:
        self._max_bytes = max_bytes or _MAX_BYTES
        self._lock = threading.RLock()
        # From (salt, digest) to (content, bytes).
        self._entries: OrderedDict[tuple[str | None, bytes], tuple[Content, int]] = OrderedDict()
        self._bytes = 0
        # These far outlive the entries. None marks a uuid that has named two contents, and so now names neither.
        self._digest_by_uuid: OrderedDict[bytes, bytes | None] = OrderedDict()

    def get(self, salt: str | None, digest: bytes) -> Content | None:
        key = (salt, digest)
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            content, _ = self._entries[key]
            return content

    def get_by_uuid(self, salt: str | None, uuid: str | None, field: str) -> Content:
        if uuid is None:
            raise InputError(f"{field} is empty, and has no uuid.", field)
        key = _uuid_key(salt, uuid)
        cause = "is not held"
        with self._lock:
            if key in self._digest_by_uuid:
                digest = self._digest_by_uuid[key]
                if digest is None:
                    cause = "has been sent with different contents"
                elif (content := self.get(salt, digest)) is not None:
                    self._digest_by_uuid.move_to_end(key)
                    return content
        raise InputError(f"{field} has only a uuid, which {cause}; send its content too.", field)

    def put(self, salt: str | None, digest: bytes, content: Content, size: int, uuid: str | None = None) -> None:
        key = (salt, digest)
        with self._lock:
            if key in self._entries:
                self._evict(key)
            if size <= self._max_bytes:  # a larger one would only push all others out
                self._entries[key] = (content, size)
                self._bytes += size
            while self._bytes > self._max_bytes:
                self._evict(next(iter(self._entries)))
            if uuid is not None:
                self._record_uuid(_uuid_key(salt, uuid), digest)

    def _evict(self, key: tuple[str | None, bytes]) -> None:
        _, size = self._entries.pop(key)
        self._bytes -= size

    def _record_uuid(self, key: bytes, digest: bytes) -> None:
        earlier_digest = self._digest_by_uuid.pop(key, digest)
        self._digest_by_uuid[key] = digest if earlier_digest == digest else None
        if len(self._digest_by_uuid) > _MAX_UUIDS:
            self._digest_by_uuid.popitem(last=False)


def _uuid_key(salt: str | None, uuid: str) -> bytes:
    return hashlib.sha256(ascii((salt, uuid)).encode()).digest()
