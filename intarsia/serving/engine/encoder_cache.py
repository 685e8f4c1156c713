"""Keeps the books of the device's table of encoded rows, and decides what each step encodes."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from intarsia.serving.engine.encoding import Bucket, Encoding, Unit
from intarsia.serving.engine.limits import Limits
from intarsia.serving.engine.prompt import Prompt
from intarsia.serving.engine.step import Encode


@dataclass
class _Entry:
    table_rows: Int[np.ndarray, " rows"]  # of all that its units give
    is_encoded: Bool[np.ndarray, " units"]
    step: int = 0  # the last that used it


class EncoderCache:
    """By content and salt, least recently used out.

    Only what the step being planned uses is pinned. That is enough: the device runs steps in order, and a prefill that
    stops inside a span is the first to go on in the next step. Whatever is evicted can be encoded again.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._entries: OrderedDict[tuple[str | None, bytes], _Entry] = OrderedDict()
        self._free = np.arange(limits.encoder_rows, dtype=np.int32)
        self._step = self._spent = 0
        self._planned: dict[Bucket, list[tuple[Unit, np.ndarray]]] = {}

    def begin_step(self) -> None:
        self._step, self._spent, self._planned = self._step + 1, 0, {}

    def calls(self) -> Iterator[Encode]:
        """What this step encodes, in batches."""
        for bucket, units in self._planned.items():
            for start in range(0, len(units), most := bucket.batch_sizes[-1]):
                yield self.call(bucket, units[start : start + most])

    def call(self, bucket: Bucket, units: list[tuple[Unit, Int[np.ndarray, " rows"]]]) -> Encode:
        """Each unit comes with its places in the table. Copies of the first fill the batch."""
        size = min(size for size in bucket.batch_sizes if size >= len(units))
        destinations = np.full((size, bucket.rows), self._limits.encoder_rows, np.int32)
        for own, (_, places) in zip(destinations, units, strict=False):
            own[: len(places)] = places
        inputs = [unit.inputs for unit, _ in units] + [units[0][0].inputs] * (size - len(units))
        return Encode(bucket, tuple(map(np.stack, zip(*inputs, strict=True))), destinations)

    def reach(self, prompt: Prompt, start: int, end: int) -> int:
        """Plans the encoding that positions `start:end` need. Returns how far the budget and the room go."""
        for span, first, last in prompt.overlaps(start, end):
            if not isinstance(encoding := span.rows, Encoding):
                continue
            if (entry := self._entry(prompt.cache_salt, encoding)) is None:
                return first
            needed = encoding.unit_of[first - span.start : last - span.start]
            while not (is_ready := entry.is_encoded[needed]).all():
                if not self._plan(entry, encoding, int(needed[is_ready.argmin()])):
                    return first + int(is_ready.argmin())
        return end

    def find(self, salt: str | None, encoding: Encoding) -> Int[np.ndarray, " rows"]:
        """Where its rows are, or will be."""
        return self._entries[salt, encoding.key].table_rows[encoding.order]

    def _entry(self, salt: str | None, encoding: Encoding) -> _Entry | None:
        key, size = (salt, encoding.key), encoding.stored_rows
        if key not in self._entries:
            while len(self._free) < size:
                if next(iter(self._entries.values())).step == self._step:
                    return None
                self._free = np.concatenate([self._entries.popitem(last=False)[1].table_rows, self._free])
            self._entries[key] = _Entry(self._free[:size].copy(), np.zeros(len(encoding.units), bool))
            self._free = self._free[size:]
        self._entries.move_to_end(key)
        self._entries[key].step = self._step
        return self._entries[key]

    def _plan(self, entry: _Entry, encoding: Encoding, index: int) -> bool:
        """A step's first unit is admitted whatever it costs."""
        unit, start = encoding.units[index], encoding.starts[index]
        if self._planned and self._spent + unit.cost > self._limits.encoder_budget:
            return False
        self._planned.setdefault(unit.bucket, []).append((unit, entry.table_rows[start : start + unit.rows]))
        self._spent += unit.cost
        entry.is_encoded[index] = True
        return True
