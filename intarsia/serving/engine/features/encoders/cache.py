"""Keeps the books of the device's table of encoded rows, and decides what each step encodes."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from intarsia.model.towers.bucket import BUILT_IN_TOWERS, Bucket
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.batch.step import BASE_WEIGHTS, Call
from intarsia.serving.engine.features.lora import Adapter
from intarsia.serving.engine.request.request import Request
from intarsia.serving.engine.request.spans.encoding import EncoderInput, Encoding

# A job has an input, and the places in the table where its rows go.
Job = tuple[EncoderInput, Int[np.ndarray, " rows"]]
READ_ROWS = 256  # One call of `read_encoded` returns this many rows of the table.


class Encoded(Protocol):
    """The result of an `encoder_call`. Making NumPy arrays of it waits for the device."""

    @property
    def rows(self) -> ArrayLike: ...

    @property
    def scores(self) -> ArrayLike | None: ...


class _Key(NamedTuple):
    salt: str | None
    tower: bytes
    content: bytes


@dataclass
class _Entry:
    places: Int[np.ndarray, " rows"]  # All that its inputs give goes to these places of the table.
    is_encoded: Bool[np.ndarray, " inputs"]


class EncoderCache:
    """Entries are keyed by content, salt and the adapter's tower, and evicted least recently used first.

    An entry is pinned while the step being planned uses it, or a prefill has stopped inside it. No more is needed,
    since the device runs steps in order, and whatever is evicted can be encoded again.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._free = np.arange(limits.encoder_rows, dtype=np.int32)
        self._stopped_in: dict[Request, _Key] = {}
        # These are of the step being planned.
        self._used: set[_Key] = set()
        self._spent = 0
        self._jobs: dict[tuple[Bucket, int], list[Job]] = {}  # They are also by the weight set that has the tower.

    def clear(self) -> None:
        """Forgets all entries. Call it between steps."""
        self._entries.clear()
        self._free = np.arange(self._limits.encoder_rows, dtype=np.int32)

    def schedule_encoding(self, request: Request, start: int, end: int, weight_set: int = BASE_WEIGHTS) -> int:
        """Plans the encoding that positions `start:end` need. Returns how far the budget and the table's room go."""
        self.let_go(request)
        for span, first, last in request.prompt.overlaps(start, end):
            encoding = span.rows
            if not isinstance(encoding, Encoding):
                continue
            key = _key_of(request, encoding)
            entry = self._use(key, encoding)
            if entry is None:
                return first
            needed = encoding.input_of_row[first - span.start : last - span.start]
            reached = first + self._add_jobs(entry, encoding, needed, weight_set if key.tower else BASE_WEIGHTS)
            if reached < span.end:
                self._stopped_in[request] = key
                return reached
        return end

    def calls_for_caller(
        self, encoding: Encoding, index: int, adapter: Adapter | None, salt: str | None, weight_set: int, must_run: bool
    ) -> list[Call]:
        """Returns the calls whose results, end to end, begin with the rows of one input. Make them between steps.

        They share the entries of prompts with that salt. `must_run` runs the tower even if the table has the rows.
        """
        one = encoding.inputs[index]
        entry = None
        if encoding.stored_rows <= self._limits.encoder_rows:
            entry = self._use(_key(salt, adapter, encoding), encoding)
            self._used.clear()
        if entry is None:
            return [encoder_call([(one, np.zeros(0, np.int32))], weight_set, self._limits)]
        places = entry.places[encoding.starts[index] : encoding.starts[index + 1]]
        if must_run or not entry.is_encoded[index]:
            entry.is_encoded[index] = True
            return [encoder_call([(one, places)], weight_set, self._limits)]
        starts = range(0, len(places), READ_ROWS)
        return [Call("read_encoded", (np.resize(places[start:], READ_ROWS),)) for start in starts]

    def let_go(self, request: Request) -> None:
        self._stopped_in.pop(request, None)

    def end_step(self) -> list[Call]:
        """Returns the calls that have been planned, in batches, and begins the next step's plan."""
        calls = []
        for (bucket, weight_set), jobs in self._jobs.items():
            largest_batch = bucket.batch_sizes[-1]
            for start in range(0, len(jobs), largest_batch):
                calls.append(encoder_call(jobs[start : start + largest_batch], weight_set, self._limits))
        self._used.clear()
        self._spent = 0
        self._jobs = {}
        return calls

    def places_of(self, request: Request, encoding: Encoding) -> Int[np.ndarray, " rows"]:
        """Returns where in the table the encoding's rows are, or will be."""
        return self._entries[_key_of(request, encoding)].places[encoding.order]

    def _use(self, key: _Key, encoding: Encoding) -> _Entry | None:
        """Returns the encoding's entry, which is made if need be. Returns None if too much of the table is pinned."""
        size = encoding.stored_rows
        if key not in self._entries:
            pinned = self._used.union(self._stopped_in.values())
            while len(self._free) < size:
                oldest = next((other for other in self._entries if other not in pinned), None)
                if oldest is None:
                    return None
                self._free = np.concatenate([self._entries.pop(oldest).places, self._free])
            self._entries[key] = _Entry(self._free[:size].copy(), np.zeros(len(encoding.inputs), bool))
            self._free = self._free[size:]
        self._entries.move_to_end(key)
        self._used.add(key)
        return self._entries[key]

    def _add_jobs(self, entry: _Entry, encoding: Encoding, needed: Int[np.ndarray, " rows"], weight_set: int) -> int:
        """Plans the inputs that some rows need, and returns how many of the rows the budget covers.

        A step's first input is admitted whatever it costs.
        """
        while not entry.is_encoded[needed].all():
            first_missing = int(entry.is_encoded[needed].argmin())
            index = int(needed[first_missing])
            one = encoding.inputs[index]
            if self._jobs and self._spent + one.cost > self._limits.encoder_budget:
                return first_missing
            start = encoding.starts[index]
            self._jobs.setdefault((one.bucket, weight_set), []).append((one, entry.places[start : start + one.rows]))
            self._spent += one.cost
            entry.is_encoded[index] = True
        return len(needed)


def encoder_call(jobs: list[Job], weight_set: int, limits: Limits) -> Call:
    """Returns one call of a tower. Copies of the first input fill the batch, and rows with no place are dropped."""
    bucket = jobs[0][0].bucket
    batch_size = min(size for size in bucket.batch_sizes if size >= len(jobs))
    destinations = np.full((batch_size, bucket.rows), limits.encoder_rows, np.int32)
    for index, (_, places) in enumerate(jobs):
        destinations[index, : len(places)] = places
    examples = [one.arrays for one, _ in jobs]
    examples += [examples[0]] * (batch_size - len(jobs))
    inputs = tuple(map(np.stack, zip(*examples, strict=True)))
    return Call("encode", (bucket, inputs, destinations, weight_set))


def _key_of(request: Request, encoding: Encoding) -> _Key:
    return _key(request.prompt.cache_salt, request.get(Adapter), encoding)


def _key(salt: str | None, adapter: Adapter | None, encoding: Encoding) -> _Key:
    tower = b""
    if adapter and any(one.bucket.tower in BUILT_IN_TOWERS for one in encoding.inputs):
        tower = adapter.tower_key
    return _Key(salt, tower, encoding.inputs_key)
