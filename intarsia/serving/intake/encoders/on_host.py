"""A user's encoder in any framework, which is called as it is.

A prompt's length must be known before the engine gets it. So unless `count_rows` tells, a new input is encoded while
its prompt is read. Its count is remembered for far longer than its rows, which a prefix hit then does not need.
"""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from intarsia.model.towers.encoder import Encoder, takes_stacks
from intarsia.serving.engine.host_rows import HostRows, Rows
from intarsia.serving.engine.limits import Limits
from intarsia.serving.intake.encoders import torch_modules
from intarsia.serving.intake.encoders.batcher import Batcher
from intarsia.serving.intake.encoders.own_encoder import OwnEncoder
from intarsia.serving.intake.media.processor_cache import ProcessorCache
from intarsia.serving.intake.raw_rows import own_copy, read_rows
from intarsia.serving.intake.tensors import to_array

_BYTES_PER_COUNT = 2**11  # so that its cache holds 131,072


@dataclass(frozen=True, eq=False)
class _Job:
    salt: str | None
    digest: bytes
    inputs: tuple[np.ndarray | bytes, ...]
    count: int | None  # what `count_rows` said


class HostEncoder(OwnEncoder):
    def __init__(self, encoder: Encoder, limits: Limits, cache_bytes: int | None) -> None:
        super().__init__(encoder)
        self._limits = limits
        self._batch_sizes = sorted(encoder.batch_sizes) if takes_stacks(encoder) else None
        self.largest_batch = self._batch_sizes[-1] if self._batch_sizes else 1
        self._batcher: Batcher[_Job, Rows] = Batcher(self._encode, self.largest_batch, f"intarsia-{encoder.name}")
        self._cache_bytes = cache_bytes
        self._version = 0
        self._lock = threading.Lock()  # so that an input is always found either in the cache or in the batcher
        self._use(encoder.module)

    def checked_update(self, source: Any) -> Callable[[], None]:
        """Raises ValueError if the source does not fit. Otherwise, returns a function that makes the update."""
        if callable(source):
            return partial(self._batcher.between_batches, partial(self._use, source))
        if not torch_modules.is_torch_module(self._module):
            raise ValueError("The encoder is no torch module, so the source must be a callable to take its place.")
        state = torch_modules.checked_state(self._module, source)

        def load() -> None:
            self._module.load_state_dict(state, strict=False)
            self._use(self._module)

        return partial(self._batcher.between_batches, load)

    def _use(self, module: Any) -> None:
        if torch_modules.is_torch_module(module):
            module.eval()  # with dropout, an input would have no one result to cache
        with self._lock:
            self._module = module
            self._rows: ProcessorCache[Rows] = ProcessorCache(self._cache_bytes)
            self._counts: ProcessorCache[int] = ProcessorCache()
            self._version += 1

    def _rows_of_inputs(self, inputs: tuple[Any, ...], salt: str | None, field: str) -> HostRows:
        with self._users_code(field):
            job = self._job(inputs, salt)
        count = job.count or self._counts.get(salt, job.digest)
        version = self._version
        future = None
        if count is None:
            future = self._start(job)
            count = 1 if future.exception() else len(future.result())  # the engine fails its request in any case
        input_bytes = sum(len(one) if isinstance(one, bytes) else one.nbytes for one in job.inputs)
        row_bytes = count * self._limits.hidden_size * self._limits.activation_dtype.itemsize
        start = partial(self._start, job)
        refusal = self._refusal(field)
        return HostRows(
            job.digest, count, input_bytes + row_bytes, refusal, start, lambda: self._version, future, version
        )

    def _job(self, given: tuple[Any, ...], salt: str | None) -> _Job:
        # Copy the arrays, since the caller may change its own afterwards.
        inputs = tuple(one if isinstance(one, bytes) else to_array(one, "its input").copy() for one in given)
        digest = hashlib.sha256(ascii((self.encoder.name, _shapes(inputs))).encode())
        for one in inputs:
            digest.update(one if isinstance(one, bytes) else one.ravel().view(np.uint8).data)
        count = int(self.encoder.count_rows(*inputs)) if self.encoder.count_rows else None
        if count is not None and count < 1:
            raise ValueError(f"it counts {count} rows; expected at least 1")
        return _Job(salt, digest.digest(), inputs, count)

    def _start(self, job: _Job) -> Future[Rows]:
        with self._lock:
            rows = self._rows.get(job.salt, job.digest)
            if rows is None:
                return self._batcher.submit(job, key=(job.salt, job.digest), group=_shapes(job.inputs))
        future: Future[Rows] = Future()
        future.set_result(rows)
        return future

    def _encode(self, jobs: list[_Job]) -> list[Rows | Exception]:
        """Runs on the batcher's thread."""
        try:
            outputs = self._call_module(jobs)
        except BaseException as error:  # the user's code may raise anything, SystemExit included
            if len(jobs) == 1:
                return [ValueError(self._cause(error))]
            return [self._encode([job])[0] for job in jobs]  # so that only those at fault fail
        return [self._keep(job, output) for job, output in zip(jobs, outputs, strict=True)]

    def _call_module(self, jobs: list[_Job]) -> list[Any]:
        if self._batch_sizes is None:
            [job] = jobs
            return [
                torch_modules.call(self._module, [one if isinstance(one, bytes) else one.copy() for one in job.inputs])
            ]
        size = min(size for size in self._batch_sizes if size >= len(jobs))
        examples = [job.inputs for job in jobs] + [jobs[0].inputs] * (size - len(jobs))
        outputs = torch_modules.call(self._module, [np.stack(column) for column in zip(*examples, strict=True)])
        if len(outputs) != size:
            raise ValueError(f"it gives {len(outputs)} results for a stack of {size}")
        return [outputs[index] for index in range(len(jobs))]

    def _keep(self, job: _Job, output: Any) -> Rows | Exception:
        try:
            rows = read_rows(output, self._limits.hidden_size, "its result")
            if job.count and len(rows) < job.count:
                raise ValueError(f"it gives {len(rows)} rows, and counts {job.count}")
            rows = own_copy(rows[: job.count], self._limits.activation_dtype, "its result")
        except Exception as error:  # the result may be any object
            return ValueError(self._cause(error))
        with self._lock:
            self._rows.put(job.salt, job.digest, rows, rows.nbytes)
        self._counts.put(job.salt, job.digest, len(rows), _BYTES_PER_COUNT)
        return rows


def _shapes(inputs: tuple[np.ndarray | bytes, ...]) -> tuple[Any, ...]:
    return tuple(len(one) if isinstance(one, bytes) else (one.shape, one.dtype.name) for one in inputs)
