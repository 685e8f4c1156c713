"""Runs a user's encoder on the host, in any framework, by calling it as it is.

A prompt's length must be known before the engine gets it. So unless `count_rows` tells, a new input is encoded while
its prompt is read. Its count is remembered for far longer than its rows, which a prefix hit then does not need.
"""

import hashlib
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from intarsia.model.towers.encoder import Encoder, takes_stacks
from intarsia.serving.engine.batch.limits import Limits
from intarsia.serving.engine.request.spans.host_rows import HostRows, Rows
from intarsia.serving.fair_cache import ENTRY_BYTES
from intarsia.serving.inputs.multimodal.encoders import torch_modules
from intarsia.serving.inputs.multimodal.encoders.batcher import Batcher
from intarsia.serving.inputs.multimodal.encoders.own_encoder import OwnEncoder, copy_of, size_of
from intarsia.serving.inputs.processor_cache import ProcessorCache
from intarsia.serving.inputs.tensors.conversion import to_array
from intarsia.serving.inputs.tensors.raw_rows import own_copy, read_rows
from intarsia.serving.inputs.tensors.torch_types import is_torch_module
from intarsia.serving.inputs.tensors.weight_watch import WeightWatch

_COUNT_CACHE_BYTES = 2**17 * ENTRY_BYTES


@dataclass(frozen=True, eq=False)
class _Job:
    salt: str | None
    digest: bytes
    inputs: tuple[np.ndarray | bytes, ...]
    count: int | None  # This is what `count_rows` said.


@dataclass(frozen=True, eq=False)
class _Version:
    """Holds what the module has given since its weights last changed."""

    number: int
    module: Any
    rows: ProcessorCache[Rows]
    counts: ProcessorCache[int]


class HostEncoder(OwnEncoder):
    def __init__(self, encoder: Encoder, limits: Limits, cache_bytes: int | None, stopped: Future[str]) -> None:
        super().__init__(encoder, stopped)
        self._limits = limits
        self._batch_sizes = sorted(encoder.batch_sizes) if takes_stacks(encoder) else None
        self.largest_batch = self._batch_sizes[-1] if self._batch_sizes else 1
        self._cache_bytes = cache_bytes
        # Under this lock, an input is always found either in the cache or in the batcher.
        self._lock = threading.Lock()
        self._batcher = self._new_batcher()
        self._version_numbers = itertools.count()
        self._updates = 0
        self._begin_version(encoder.module)
        self._watch = WeightWatch(encoder.module)
        self._watch_lock = threading.Lock()
        self._may_be_trained = False

    def checked_update(self, source: Any) -> Callable[[], None]:
        """Returns a function that updates the encoder from the source, or raises ValueError if that does not fit.

        The function never waits for the module. The result of a call that is under way is dropped.
        """
        if callable(source):
            return partial(self._use, source, WeightWatch(source))
        module = self._version.module
        if not is_torch_module(module):
            raise ValueError("The encoder is no torch module, so the source must be a callable to take its place.")
        state = torch_modules.checked_state(module, source)

        def load() -> None:
            module.load_state_dict(state, strict=False)
            self._use(module, self._watch)

        return load

    def forget_rows(self) -> None:
        """Makes sure that no later prompt gets rows, or pages, that the module has given so far."""
        self._begin_version(self._version.module)

    def expect_training(self) -> None:
        """Has the next input look at the module's weights, which its owner may have changed since the last prompt."""
        self._may_be_trained = True

    def _use(self, module: Any, watch: WeightWatch) -> None:
        batcher = self._batcher
        if module is not self._version.module:
            self._batcher = self._new_batcher()  # The old module may hang on the old thread.
        self._begin_version(module)
        self._watch = watch
        self._updates += 1
        batcher.cancel_all()  # Those who wait will ask again.

    def _new_batcher(self) -> Batcher[tuple[_Version, _Job], Rows]:
        return Batcher(self._encode, self.largest_batch, self.encoder.name)

    def _begin_version(self, module: Any) -> None:
        number = next(self._version_numbers)
        self._version = _Version(number, module, ProcessorCache(self._cache_bytes), ProcessorCache(_COUNT_CACHE_BYTES))

    def _forget_rows_if_trained(self) -> None:
        with self._watch_lock:
            if self._may_be_trained:
                self._may_be_trained = False
                if self._watch.has_changed():
                    self.forget_rows()

    def _rows_of_inputs(self, inputs: tuple[Any, ...], salt: str | None, field: str) -> HostRows:
        job = self._run_users_code(partial(self._job, inputs, salt), field, calls_user=bool(self.encoder.count_rows))
        self._forget_rows_if_trained()
        version = self._version
        updates = self._updates
        count = job.count or version.counts.get(salt, job.digest)
        future = None
        if count is None:
            future = self._encode_now(job)
            # If the encoder has failed, the engine fails the request whatever its count.
            count = 1 if future.exception() else len(future.result())
        row_bytes = count * self._limits.hidden_size * self._limits.activation_dtype.itemsize
        return HostRows(
            key=job.digest + version.number.to_bytes(8),
            count=count,
            nbytes=sum(map(size_of, job.inputs)) + row_bytes,
            refusal=self._refusal(field),
            encode=partial(self._start, job),
            wait_for=self._wait_with_seat,
            count_updates=lambda: self._updates,
            future=future,
            updates=updates,
        )

    def _encode_now(self, job: _Job) -> Future[Rows]:
        """Starts the job and waits until it has ended. If the caller leaves before that, the job is dropped."""
        while True:
            future = self._start(job)
            self._wait_or_drop(future)
            if not future.cancelled():  # It is cancelled only if an update has come between.
                return future

    def _wait_with_seat(self, future: Future[Rows]) -> None:
        with self._room.seat():
            self._wait_or_drop(future)

    def _wait_or_drop(self, future: Future[Rows]) -> None:
        try:
            self._wait_for(future)
        finally:
            future.cancel()

    def _job(self, given: tuple[Any, ...], salt: str | None) -> _Job:
        # Copy the arrays, since the caller may change its own afterwards.
        inputs = tuple(one if isinstance(one, bytes) else to_array(one, "its input").copy() for one in given)
        digest = hashlib.sha256(ascii((self.encoder.name, _shapes(inputs))).encode())
        for one in inputs:
            digest.update(one if isinstance(one, bytes) else one.ravel().view(np.uint8).data)
        count = None
        if self.encoder.count_rows:
            count = int(self.encoder.count_rows(*inputs))
            if count < 1:
                raise ValueError(f"it counts {count} rows; expected at least 1")
        return _Job(salt, digest.digest(), inputs, count)

    def _start(self, job: _Job) -> Future[Rows]:
        with self._lock:
            version = self._version
            rows = version.rows.get(job.salt, job.digest)
            if rows is None:
                key = (version, job.salt, job.digest)
                return self._batcher.submit((version, job), key, group=(version, _shapes(job.inputs)))
        future: Future[Rows] = Future()
        future.set_result(rows)
        return future

    def _encode(self, batch: list[tuple[_Version, _Job]]) -> list[Rows | Exception]:
        """Runs the module on the batcher's thread."""
        version, _ = batch[0]
        jobs = [job for _, job in batch]
        try:
            outputs = self._call_module(version.module, jobs)
        except BaseException as error:  # The user's code may raise anything, SystemExit included.
            if len(jobs) == 1:
                return [ValueError(self._cause(error))]
            return [self._encode([one])[0] for one in batch]  # Each is run alone, so that only those at fault fail.
        return [self._keep(version, job, output) for job, output in zip(jobs, outputs, strict=True)]

    def _call_module(self, module: Any, jobs: list[_Job]) -> list[Any]:
        if self._batch_sizes is None:
            [job] = jobs
            return [torch_modules.call(module, list(map(copy_of, job.inputs)))]
        size = min(size for size in self._batch_sizes if size >= len(jobs))
        examples = [job.inputs for job in jobs] + [jobs[0].inputs] * (size - len(jobs))
        outputs = torch_modules.call(module, [np.stack(column) for column in zip(*examples, strict=True)])
        if len(outputs) != size:
            raise ValueError(f"it gives {len(outputs)} results for a stack of {size}")
        return [outputs[index] for index in range(len(jobs))]

    def _keep(self, version: _Version, job: _Job, output: Any) -> Rows | Exception:
        try:
            rows = read_rows(output, self._limits.hidden_size, "its result")
            if job.count and len(rows) < job.count:
                raise ValueError(f"it gives {len(rows)} rows, and counts {job.count}")
            rows = own_copy(rows[: job.count], self._limits.activation_dtype, "its result")
        except Exception as error:  # The result may be any object.
            return ValueError(self._cause(error))
        with self._lock:
            version.rows.put(job.salt, job.digest, rows, rows.nbytes)
        version.counts.put(job.salt, job.digest, len(rows), size=0)
        return rows


def _shapes(inputs: tuple[np.ndarray | bytes, ...]) -> tuple[Any, ...]:
    return tuple(len(one) if isinstance(one, bytes) else (one.shape, one.dtype.name) for one in inputs)
