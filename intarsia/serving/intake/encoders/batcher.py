"""Gathers jobs from any thread into batches, and runs those one after another on a thread of its own."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

# A batch that is not full starts once no job has come for this long.
_PATIENCE_SECONDS = 0.004


class _Entry(NamedTuple, Generic[Job, Result]):
    job: Job
    group: Hashable
    future: Future[Result]


class Batcher(Generic[Job, Result]):
    def __init__(self, run: Callable[[list[Job]], Sequence[Result | Exception]], largest: int, name: str) -> None:
        """`run` gives a result or an exception for each job, and never raises."""
        self._run = run
        self._largest = largest
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._arrival = threading.Condition()
        self._unfinished: dict[Hashable, _Entry[Job, Result]] = {}  # oldest first

    def submit(self, job: Job, key: Hashable, group: Hashable) -> Future[Result]:
        """Unfinished jobs with the same key run once. A batch holds jobs of one group."""
        with self._arrival:
            if key not in self._unfinished:
                self._unfinished[key] = _Entry(job, group, Future())
                self._arrival.notify()
                self._thread.submit(self._run_next_batch)
            return self._unfinished[key].future

    def between_batches(self, function: Callable[[], None]) -> None:
        """Runs it on the batcher's thread, and waits for that."""
        self._thread.submit(function).result()

    def _run_next_batch(self) -> None:
        with self._arrival:
            while 0 < len(self._unfinished) < self._largest and self._arrival.wait(_PATIENCE_SECONDS):
                pass
            if not self._unfinished:
                return
            group = next(iter(self._unfinished.values())).group
            batch = [(key, entry) for key, entry in self._unfinished.items() if entry.group == group][: self._largest]
        results = self._run([entry.job for _, entry in batch])
        for (key, entry), result in zip(batch, results, strict=True):
            with self._arrival:
                del self._unfinished[key]
            if isinstance(result, Exception):
                entry.future.set_exception(result)
            else:
                entry.future.set_result(result)
