"""Encoders on the host. When a request's turn comes, it waits for the rows that lie past its prefix hit."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.spans.host_rows import HostRows, Rows
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager


class HostEncoders(Feature):
    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._unfinished = manager.unfinished

    def pending_input(self, request: Request, start: int) -> Future[str | None] | None:
        lacking = [rows for rows in _host_rows(request, start) if not rows.start().done() or rows.failure]
        if not lacking:
            return None
        return _all_ended([rows.start() for rows in lacking], request)

    def finish(self, request: Request, reason: str) -> None:
        """Drops the work that encoders have yet to do for a prompt that nobody waits for."""
        if self._unfinished.is_last_of_prompt(request):
            for rows in _host_rows(request, start=0):
                rows.cancel()


def has_host_rows(request: Request) -> bool:
    return next(_host_rows(request, start=0), None) is not None


def _all_ended(futures: list[Future[Rows]], request: Request) -> Future[str | None]:
    """Returns a future that is done once all of these have succeeded, or once any has not. Its result is any error."""
    ended: Future[str | None] = Future()
    still_running = itertools.count(len(futures) - 1, -1)

    def note_end(future: Future[Rows]) -> None:
        if not next(still_running) or future.cancelled() or future.exception():
            failures = filter(None, (rows.failure for rows in _host_rows(request, start=0)))
            with suppress(InvalidStateError):
                ended.set_result(next(failures, None))

    for future in futures:
        future.add_done_callback(note_end)
    return ended


def _host_rows(request: Request, start: int) -> Iterator[HostRows]:
    spans = request.prompt.overlaps(start, len(request.prompt))
    return (span.rows for span, _, _ in spans if isinstance(span.rows, HostRows))
