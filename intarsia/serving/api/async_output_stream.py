"""Runs generations and yields their outputs on an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from intarsia.serving.generation import Generation
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.service import Service


class AsyncOutputStream:
    """Submits all its generations on construction, which must be on the reader's event loop.

    Outputs never queue up behind a slow reader. Its next output just holds more tokens.
    """

    def __init__(self, service: Service, generations: Sequence[Generation]) -> None:
        self._service = service
        self._generations = generations
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._ready: dict[int, None] = {}  # an ordered set of the indices that are worth polling
        service.submit(generations, self._notify)

    def abort(self) -> None:
        for generation in self._generations:
            generation.abort()

    async def outputs(self) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Yields each output with its generation's place in the list. Closing the generator aborts what is left."""
        try:
            unfinished = len(self._generations)
            while unfinished:
                await self._wake.wait()
                self._wake.clear()
                self._service.thread.check()
                while self._ready:
                    index = self._pop_ready()
                    output = await _poll(self._generations[index])
                    if output is None:
                        continue
                    if output.finished:
                        unfinished -= 1
                    yield index, output
        finally:
            self.abort()

    def _notify(self, index: int) -> None:
        """Runs on the engine's thread."""
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
            self._loop.call_soon_threadsafe(self._mark_ready, index)

    def _mark_ready(self, index: int) -> None:
        self._ready[index] = None
        self._wake.set()

    def _pop_ready(self) -> int:
        oldest = next(iter(self._ready))
        del self._ready[oldest]
        return oldest


async def _poll(generation: Generation) -> RequestOutput | None:
    if generation.is_slow_to_poll:
        return await asyncio.to_thread(generation.poll)
    return generation.poll()
