"""KV prefixes: writes given keys and values into a request's pages, and reads computed ones out of them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from intarsia.serving.engine.batch.results import StepOutput
from intarsia.serving.engine.batch.scheduler_output import Chunk, SchedulerOutput
from intarsia.serving.engine.batch.step import Forward
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.spans.kv_prefix import KeysAndValues
from intarsia.serving.engine.sched.feature import Feature
from intarsia.serving.engine.sched.manager import RequestManager


class KVPrefixWriter(Feature):
    """A prefix is scheduled as any chunk is, for its pages and its share of the budget. Then it leaves the step."""

    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager

    def attach(self, slot: int, request: Request) -> bool:
        return bool(self.slots.computed[slot] < request.prompt.prefix_length)

    def complete_batch(self, batch: SchedulerOutput) -> SchedulerOutput:
        if all(chunk.start >= chunk.request.prompt.prefix_length for chunk in batch.chunks):
            return batch
        chunks = []
        for chunk in batch.chunks:
            prefix_end = min(chunk.request.prompt.prefix_length, chunk.end)
            if chunk.start < prefix_end:
                self._write(chunk._replace(end=prefix_end))
                chunk = chunk._replace(start=prefix_end)
            if chunk.size:
                chunks.append(chunk)
        return SchedulerOutput(self.slots, batch.decodes, chunks)

    def _write(self, chunk: Chunk) -> None:
        """Writes the pages that the chunk reaches. The device runs calls in order, so they can be published at once."""
        limits = self._manager.limits
        cache = self._manager.cache
        prefix = chunk.request.prompt.kv_prefix
        assert prefix
        for index in range(chunk.start // limits.page_size, limits.pages_for(chunk.end)):
            own = prefix.content[index * limits.page_size :][: limits.page_size]
            page = np.zeros((limits.page_size, *own.shape[1:]), limits.activation_dtype)
            page[: len(own)] = own
            self._manager.call("write_page", cache.page_table[chunk.slot, :, index].copy(), page)
        cache.send_pages(chunk.slot)
        cache.commit(chunk.slot, chunk.request, chunk.start, chunk.end)
        self.slots.computed[chunk.slot] = chunk.end


@dataclass
class WantedPrefix:
    """Collects the keys and values of a request's prompt."""

    pieces: list[KeysAndValues] = field(default_factory=list)
    length: int = 0

    def add(self, start: int, content: KeysAndValues) -> None:
        """Adds the positions from `start` on, apart from those that it has."""
        new = content[self.length - start :]
        self.pieces.append(new)
        self.length += len(new)


class _Read(NamedTuple):
    request: Request
    page_start: int
    filled: int  # This many of the page's positions have been computed.
    number: int  # `Computed.read` takes this.


class KVPrefixReadout(Feature):
    """It reads after each step, since a sliding window gives its pages back as it moves on."""

    def __init__(self, manager: RequestManager) -> None:
        super().__init__(manager.slots)
        self._manager = manager
        self._in_flight: dict[SchedulerOutput, list[_Read]] = {}

    def first_wanted(self, request: Request) -> int:
        if wanted := request.get(WantedPrefix):
            return wanted.length
        return request.length

    def attach(self, slot: int, request: Request) -> bool:
        return WantedPrefix in request.features

    def prepare_forward(self, batch: SchedulerOutput, forward: Forward) -> None:
        page_size = self._manager.limits.page_size
        reads = []
        for index in self.subscribed_in(batch):
            start = int(batch.starts[index])
            end = int(batch.ends[index])
            for page_start in range(start - start % page_size, end, page_size):
                pages = self._manager.cache.page_table[batch.slots[index], :, page_start // page_size].copy()
                number = forward.add_read("read_page", pages)
                reads.append(_Read(batch.requests[index], page_start, min(end - page_start, page_size), number))
        if reads:
            self._in_flight[batch] = reads

    def process_output(self, batch: SchedulerOutput, output: StepOutput) -> None:
        for request, page_start, filled, number in self._in_flight.pop(batch, ()):
            if output.computed and request.finish_reason is None:
                request.features[WantedPrefix].add(page_start, output.computed.read(number)[:filled])
