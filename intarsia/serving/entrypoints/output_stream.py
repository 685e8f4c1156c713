"""Runs any number of prompts and yields their outputs. Only a bounded number are in the engine at a time."""

import queue
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from functools import partial

from intarsia.serving.entrypoints.preparing import Preparation, prepare_all
from intarsia.serving.output_processor.generation import Generation
from intarsia.serving.service import Service
from intarsia.serving.types.outputs import RequestOutput

_PROMPTS_PER_SLOT = 4
_MAX_ROW_BYTES = 2**30


def is_enough(service: Service, prompts: int, row_bytes: int) -> bool:
    """Returns True if no more prompts are needed: these keep the engine full, or their rows fill the memory budget."""
    return prompts >= _PROMPTS_PER_SLOT * service.limits.slots or row_bytes >= _MAX_ROW_BYTES


def check_all_first(service: Service, preparations: Sequence[Preparation]) -> Iterator[Generation]:
    """Prepares every prompt now, so that a bad one raises before any has started.

    The results are kept until their rows fill the memory budget. Later prompts are prepared again in their turn.
    """
    kept: deque[Generation] = deque()
    kept_bytes = 0
    for generation in prepare_all(service, preparations):
        if kept_bytes < _MAX_ROW_BYTES:
            kept.append(generation)
            kept_bytes += generation.row_bytes
    return _kept_then_rest(kept, prepare_all(service, preparations[len(kept) :]))


def _kept_then_rest(kept: deque[Generation], rest: Iterator[Generation]) -> Iterator[Generation]:
    while kept:
        yield kept.popleft()  # It is popped, so that its rows are freed once it has finished.
    yield from rest


class OutputStream:
    """Reads generations from a source as the engine needs them, and yields their outputs on the caller's thread."""

    def __init__(self, service: Service, source: Iterator[Generation]) -> None:
        """Reads the first generations now, and raises if the very first is bad. Each needs an `index` of its own."""
        self._service = service
        self._source = source
        self._source_error: Exception | None = None
        self._unfinished: dict[int, Generation] = {}  # Each key is a generation's index.
        self._unfinished_row_bytes = 0
        self._unsubmitted: list[Generation] = []
        self._ready: queue.SimpleQueue[int] = queue.SimpleQueue()  # These indices are worth polling.

        self._read_source()
        if self._source_error and not self._unfinished:
            raise self._source_error

    def outputs(self) -> Generator[RequestOutput, None, None]:
        """Yields outputs as they come. Closing the generator aborts what is unfinished.

        If the source raises, the generations before that point finish first, and then the error is raised here.
        """
        try:
            while self._unfinished:
                self._submit()
                index = self._ready.get()
                self._service.engine.check()
                output = self._poll(index)
                if output is None:
                    continue
                yield output
                if output.finished:
                    self._forget(index)
                    self._read_source()
        finally:
            for generation in self._unfinished.values():
                generation.abort()
        if self._source_error:
            raise self._source_error

    def generation_of(self, output: RequestOutput) -> Generation:
        """Returns the generation of the output that was yielded last."""
        return self._unfinished[output.index]

    def left_behind(self) -> Iterator[RequestOutput]:
        """Yields the outputs that the engine had finished when `outputs` was stopped. One may have come already."""
        return filter(None, (generation.read_again() for generation in self._unfinished.values()))

    def _read_source(self) -> None:
        if self._source_error:
            return
        while not is_enough(self._service, len(self._unfinished), self._unfinished_row_bytes):
            try:
                generation = next(self._source)
            except StopIteration:
                return
            except Exception as error:  # A prompt may be bad, and the caller's iterator may raise anything.
                self._source_error = error
                return
            self._unfinished[generation.index] = generation
            self._unfinished_row_bytes += generation.row_bytes
            self._unsubmitted.append(generation)

    def _submit(self) -> None:
        generations = self._unsubmitted
        if not generations:
            return
        self._unsubmitted = []
        indices = [generation.index for generation in generations]
        # The engine keeps the callback. A method would keep the service alive too, after its user has dropped it.
        self._service.submit(generations, partial(_mark_ready, self._ready, indices))

    def _poll(self, index: int) -> RequestOutput | None:
        generation = self._unfinished.get(index)
        if generation is None:
            return None  # The notification is late, and its generation has finished.
        return generation.poll()

    def _forget(self, index: int) -> None:
        generation = self._unfinished.pop(index)
        self._unfinished_row_bytes -= generation.row_bytes


def _mark_ready(ready: "queue.SimpleQueue[int]", indices: list[int], place: int) -> None:
    ready.put(indices[place])
