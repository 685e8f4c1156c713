"""Follows generations from an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from intarsia.serving.generation import Generation
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.service import Service


class Follower:
    """Submits the generations at once. Nothing queues up behind a slow reader: its next output holds more tokens."""

    def __init__(self, service: Service, generations: Sequence[Generation]) -> None:
        self._service, self._generations = service, generations
        self._loop, self._wake = asyncio.get_running_loop(), asyncio.Event()
        self._changed: dict[int, None] = {}
        service.submit(generations, self._notify)

    def abort(self) -> None:
        for generation in self._generations:
            generation.abort()

    async def outputs(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Each with its generation's index. Closing this aborts what is left."""
        try:
            unfinished = len(self._generations)
            while unfinished:
                await self._wake.wait()
                self._wake.clear()
                self._service.thread.check()
                while self._changed:
                    del self._changed[index := next(iter(self._changed))]
                    generation = self._generations[index]
                    if (
                        output := await asyncio.to_thread(generation.poll)
                        if generation.is_slow_to_poll
                        else generation.poll()
                    ):
                        unfinished -= output.finished
                        yield index, output
        finally:
            self.abort()

    def _notify(self, index: int) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
            self._loop.call_soon_threadsafe(self._mark, index)

    def _mark(self, index: int) -> None:
        self._changed[index] = None
        self._wake.set()
