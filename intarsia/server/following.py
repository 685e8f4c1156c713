"""Follows generations from an event loop, for as long as their client stays."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from starlette.types import Receive

from intarsia.serving.generation import Generation
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.service import Service


async def follow(
    service: Service, generations: Sequence[Generation], receive: Receive
) -> AsyncGenerator[tuple[int, RequestOutput], None]:
    """Submits the generations, and yields each output with its generation's index.

    Nothing queues up behind a slow reader: the next output simply holds more tokens.
    """
    loop, wake = asyncio.get_running_loop(), asyncio.Event()
    changed: dict[int, None] = {}

    def mark(index: int) -> None:
        changed[index] = None
        wake.set()

    def notify(index: int) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
            loop.call_soon_threadsafe(mark, index)

    def abort() -> None:
        for generation in generations:
            generation.abort()

    async def abort_on_hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        abort()

    watcher = asyncio.create_task(abort_on_hang_up())
    try:
        service.submit(generations, notify)
        unfinished = len(generations)
        while unfinished:
            await wake.wait()
            wake.clear()
            service.thread.check()
            while changed:
                del changed[index := next(iter(changed))]
                poll = generations[index].poll
                if output := await asyncio.to_thread(poll) if generations[index].awaits_scores else poll():
                    unfinished -= output.finished
                    yield index, output
    finally:
        watcher.cancel()
        abort()
