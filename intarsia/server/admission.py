"""Bounds what may wait in the server, so that overload gives a quick 429 and not a full memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from intarsia.server.errors import ApiError
from intarsia.server.settings import Settings
from intarsia.serving.service import Service

# (requests, bytes): what the caller holds or is about to, in all. Raises ApiError if there is no room.
Claim = Callable[[int, int], None]


class Admission:
    """Counts the engine's requests and their rows, and the bodies that are still on their way there."""

    def __init__(self, service: Service, settings: Settings) -> None:
        self._service, self._settings = service, settings
        self._claims: dict[object, tuple[int, int]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        """Until the requests have been submitted."""
        key, is_open = object(), True

        def resize(requests: int, size: int) -> None:
            limits = self._settings.max_waiting_requests, self._settings.max_waiting_bytes
            with self._lock:
                self._claims.pop(key, None)
                others = map(sum, zip(self._service.thread.load(), *self._claims.values(), strict=True))
                for name, own, held, limit in zip(("requests", "bytes"), (requests, size), others, limits, strict=True):
                    if own > limit:
                        raise ApiError(413, f"This request needs {own} {name}; --max-waiting-{name} is {limit}.")
                    if own and own + held > limit:
                        raise ApiError(429, f"The server is full: --max-waiting-{name} is {limit}. Try again later.")
                if is_open:  # a thread may outlive a request that was cancelled
                    self._claims[key] = requests, size

        try:
            yield resize
        finally:
            with self._lock:
                is_open = False
                self._claims.pop(key, None)
