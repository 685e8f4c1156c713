"""Feeds any number of prompts to the engine, a bounded share at a time, and yields their outputs."""

import itertools
import queue
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial

from intarsia.serving.generation import Generation
from intarsia.serving.outputs import RequestOutput
from intarsia.serving.service import Service

_PER_SLOT, _ROW_BYTES = 4, 2**30


def is_enough(service: Service, prompts: int, row_bytes: int) -> bool:
    """Whether this much under way keeps the engine full."""
    return prompts >= _PER_SLOT * service.limits.slots or row_bytes >= _ROW_BYTES


def checked_first(preparations: Sequence[Callable[[], Generation]]) -> Iterator[Generation]:
    """Tries all now. It keeps the results while they fit the budget, and prepares the rest again in their turn."""
    kept, size = [], 0
    for prepare in preparations:
        generation = prepare()
        if size < _ROW_BYTES:
            kept.append(generation)
            size += generation.row_bytes
    rest = (prepare() for prepare in preparations[len(kept) :])
    kept.reverse()
    return itertools.chain((kept.pop() for _ in range(len(kept))), rest)


class Feed:
    def __init__(self, service: Service, source: Iterator[Generation]) -> None:
        """Takes the first share now. Each generation needs an `index` of its own."""
        self._service, self._source = service, source
        self._live: dict[int, Generation] = {}
        self._bytes = 0
        self._unsent: list[Generation] = []
        self._failure: Exception | None = None
        self._take()
        if self._failure and not self._live:
            raise self._failure

    def outputs(self) -> Generator[RequestOutput, None, None]:
        """As they come. If the source fails, this raises once the generations before have finished."""
        ready: queue.SimpleQueue[int] = queue.SimpleQueue()
        try:
            while self._live:
                if unsent := self._unsent:
                    indices, self._unsent = [generation.index for generation in unsent], []
                    self._service.submit(unsent, partial(_put, ready, indices))
                    del unsent
                generation = self._live.get(ready.get())
                self._service.thread.check()
                if not generation or not (output := generation.poll()):
                    continue
                yield output
                if output.finished:
                    self._bytes -= self._live.pop(generation.index).row_bytes
                    self._take()
        finally:
            for generation in self._live.values():
                generation.abort()
        if self._failure:
            raise self._failure

    def _take(self) -> None:
        while not self._failure and not is_enough(self._service, len(self._live), self._bytes):
            try:
                generation = next(self._source)
            except StopIteration:
                return
            except Exception as error:  # of the prompt or of the caller's iterator; `outputs` raises it in its turn
                self._failure = error
                return
            self._live[generation.index] = generation
            self._bytes += generation.row_bytes
            self._unsent.append(generation)


def _put(ready: "queue.SimpleQueue[int]", indices: list[int], position: int) -> None:
    ready.put(indices[position])
