"""What one step computes, in positions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from intarsia.serving.engine.batch.slots import SlotTable
from intarsia.serving.engine.request.request import Request


class Chunk(NamedTuple):
    """Positions `start:end` of a request, whose ids and rows the host supplies."""

    request: Request
    slot: int
    start: int
    end: int
    tentative: int = 0  # This many of its last positions may be taken back, so they leave no trace in any cache.

    @property
    def size(self) -> int:
        return self.end - self.start


class SchedulerOutput:
    """A step's sequences: first the decodes, of one position each, and then the chunks. It may have none.

    Its arrays are by sequence. They are copied from the slots, which may change hands before the step is read.
    """

    def __init__(self, table: SlotTable, decodes: Int[np.ndarray, " decodes"], chunks: list[Chunk]) -> None:
        self.decodes = decodes
        self.chunks = chunks
        self.slots = decodes
        self.starts = table.computed[decodes]
        self.ends = self.starts + 1
        self.settled_ends = self.ends  # These leave out the tentative positions.
        if chunks:
            _, slots, starts, ends, tentative = zip(*chunks, strict=True)
            self.slots = np.concatenate([self.slots, slots])
            self.starts = np.concatenate([self.starts, starts])
            self.settled_ends = np.concatenate([self.ends, np.subtract(ends, tentative)])
            self.ends = np.concatenate([self.ends, ends])
        self.requests = table.request[self.slots]
        self.decode_ids = table.decode_id[decodes]
        self.is_in_prompt = self.starts < table.prompt_len[self.slots]
        # Only the device knows at which positions these sequences will end.
        self.is_unsure = table.is_unsure[self.slots] | (self.settled_ends < self.ends)
        self.token_count = len(decodes) + sum(chunk.size for chunk in chunks)

    @property
    def offsets(self) -> Int[np.ndarray, " seqs"]:
        """Returns what to add to a position of each sequence, to get the index of its token in the step."""
        return np.cumsum(self.ends - self.starts) - self.ends

    def index_of(self, slot: int) -> int:
        return self.slots.tolist().index(slot)

    def move_back(self, slot: int, count: int) -> None:
        """Lowers the positions of a slot's sequence, if it has one. The chunks keep those that were planned."""
        shift = count * (self.slots == slot)
        self.starts = self.starts - shift
        self.ends = self.ends - shift
        self.settled_ends = self.settled_ends - shift

    def chunks_with_offsets(self) -> Iterator[tuple[Chunk, int]]:
        """Yields each chunk with the index of its first token in the step."""
        offset = len(self.decodes)
        for chunk in self.chunks:
            yield chunk, offset
            offset += chunk.size
