"""Remembers what was sent under a uuid, so that a later request can leave the payload out."""

import hashlib
import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from intarsia.serving.errors import InputError

Content = TypeVar("Content")
MOST_BYTES, _MOST_NAMES = 2**28, 2**17


class Recall(Generic[Content]):
    """A uuid that has named two contents names none from then on. Thread-safe."""

    def __init__(self) -> None:
        self._digests: OrderedDict[bytes, bytes | None] = OrderedDict()  # these outlive the contents by far
        self._contents: OrderedDict[bytes, tuple[Content, int]] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def keep(self, salt: str | None, uuid: str, digest: bytes, content: Content, size: int) -> None:
        name = _name(salt, uuid)
        with self._lock:
            self._bytes -= self._contents.pop(name, (None, 0))[1]
            is_same = self._digests.pop(name, digest) == digest
            self._digests[name] = digest if is_same else None
            if is_same and size <= MOST_BYTES:
                self._contents[name] = content, size
                self._bytes += size
            while self._bytes > MOST_BYTES:
                self._bytes -= self._contents.popitem(last=False)[1][1]
            if len(self._digests) > _MOST_NAMES:
                self._bytes -= self._contents.pop(self._digests.popitem(last=False)[0], (None, 0))[1]

    def find(self, salt: str | None, uuid: str | None, field: str) -> Content:
        if uuid is None:
            raise InputError(f"{field} is empty, and has no uuid.", field)
        name = _name(salt, uuid)
        with self._lock:
            if name not in self._contents:
                cause = "is not held" if self._digests.get(name, True) else "has been sent with different contents"
                raise InputError(f"{field} has only a uuid, which {cause}; send the image too.", field)
            self._contents.move_to_end(name)
            self._digests.move_to_end(name)
            return self._contents[name][0]


def _name(salt: str | None, uuid: str) -> bytes:
    return hashlib.sha256(ascii((salt, uuid)).encode()).digest()
