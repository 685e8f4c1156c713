"""Prepared images that a later request may want again: by content, or by a uuid in place of the payload."""

import hashlib
import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from intarsia.serving.errors import InputError

Content = TypeVar("Content")
_MOST_BYTES, _MOST_UUIDS = 2**28, 2**17


class Recall(Generic[Content]):
    """Least recently used out, and apart for each salt. A uuid that has named two contents names none. Thread-safe."""

    def __init__(self) -> None:
        self._contents: OrderedDict[tuple[str | None, bytes], tuple[Content, int]] = OrderedDict()
        self._digests: OrderedDict[bytes, bytes | None] = OrderedDict()  # by uuid; these outlive the contents by far
        self._bytes, self._lock = 0, threading.RLock()

    def get(self, salt: str | None, digest: bytes) -> Content | None:
        with self._lock:
            if (salt, digest) not in self._contents:
                return None
            self._contents.move_to_end((salt, digest))
            return self._contents[salt, digest][0]

    def keep(self, salt: str | None, digest: bytes, content: Content, size: int, uuid: str | None) -> None:
        with self._lock:
            self._bytes += size - self._contents.pop((salt, digest), (None, 0))[1]
            self._contents[salt, digest] = content, size
            while self._bytes > _MOST_BYTES:
                self._bytes -= self._contents.popitem(last=False)[1][1]
            if uuid is not None:
                name = _name(salt, uuid)
                self._digests[name] = digest if self._digests.pop(name, digest) == digest else None
            if len(self._digests) > _MOST_UUIDS:
                self._digests.popitem(last=False)

    def find(self, salt: str | None, uuid: str | None, field: str) -> Content:
        if uuid is None:
            raise InputError(f"{field} is empty, and has no uuid.", field)
        with self._lock:
            digest = self._digests.get(name := _name(salt, uuid), b"")
            if not digest or (content := self.get(salt, digest)) is None:
                cause = "has been sent with different contents" if digest is None else "is not held"
                raise InputError(f"{field} has only a uuid, which {cause}; send the image too.", field)
            self._digests.move_to_end(name)
            return content


def _name(salt: str | None, uuid: str) -> bytes:
    return hashlib.sha256(ascii((salt, uuid)).encode()).digest()
