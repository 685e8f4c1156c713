"""Limits what may wait in the server, so that overload gives a quick 429 and does not fill the memory."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from intarsia.server.errors import ApiError
from intarsia.server.settings import Settings
from intarsia.serving.service import Service

# Reserves room for (requests, bytes), in place of what the caller had reserved before.
# Raises ApiError if there is no room.
Claim = Callable[[int, int], None]


class Admission:
    """Counts the engine's requests and their rows, the bodies on their way to it, and what clients have loaded."""

    def __init__(self, service: Service, settings: Settings) -> None:
        self._service = service
        self._settings = settings
        self._claims: dict[object, tuple[int, int]] = {}
        self._lock = threading.Lock()

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        """Hold the claim until the requests have been submitted. From then on, the engine counts them."""
        key = object()
        is_open = True

        def resize(requests: int, size: int) -> None:
            with self._lock:
                self._claims.pop(key, None)
                self._check_room(requests, size)
                if is_open:  # a reader thread may outlive a request that was cancelled
                    self._claims[key] = (requests, size)

        try:
            yield resize
        finally:
            with self._lock:
                is_open = False
                self._claims.pop(key, None)

    def _check_room(self, requests: int, size: int) -> None:
        held_requests, held_bytes = self._service.thread.load()
        held_bytes += self._service.adapters.added_bytes + self._service.soft_prompts.added_bytes
        for claimed_requests, claimed_bytes in self._claims.values():
            held_requests += claimed_requests
            held_bytes += claimed_bytes
        _check_limit("requests", requests, held_requests, self._settings.max_waiting_requests)
        _check_limit("bytes", size, held_bytes, self._settings.max_waiting_bytes)


def _check_limit(unit: str, needed: int, held: int, limit: int) -> None:
    if needed > limit:
        raise ApiError(413, f"This request needs {needed} {unit}; --max-waiting-{unit} is {limit}.")
    if needed and needed + held > limit:
        raise ApiError(429, f"The server is full: --max-waiting-{unit} is {limit}. Try again later.")
