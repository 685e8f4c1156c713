"""Requests that have reached their turn, and wait for an encoder on the host while others pass them."""

from collections.abc import Callable, Iterator

from intarsia.serving.engine.host_rows import HostRows
from intarsia.serving.engine.request import Request


class ParkedRequests:
    def __init__(self) -> None:
        self.requests: set[Request] = set()
        # Called on an encoder's thread, when a request is worth another look.
        self.wake: Callable[[Request], None] = lambda request: None

    def park_if_lacking_rows(self, request: Request, start: int) -> bool:
        """Starts the encoders that the positions from `start` on need. False if they have all succeeded."""
        lacking = [rows for rows in _host_rows(request, start) if not rows.start().done() or rows.failure]
        if not lacking:
            return False
        self.requests.add(request)
        lacking[0].start().add_done_callback(lambda _: self.wake(request))
        return True


def failure_of(request: Request) -> str | None:
    """Why an encoder on the host could not make some of its rows."""
    return next(filter(None, (rows.failure for rows in _host_rows(request, start=0))), None)


def _host_rows(request: Request, start: int) -> Iterator[HostRows]:
    spans = request.prompt.overlaps(start, len(request.prompt))
    return (span.rows for span, _, _ in spans if isinstance(span.rows, HostRows))
