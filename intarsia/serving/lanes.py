"""Threads for work that would hold up an event loop. Work only ever queues behind work of about its own size."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_SIZE_RATIO = 4  # from one lane to the next
# Output is measured in tokens and logprobs, each of which takes a few microseconds. This many are not worth a thread.
QUICK_OUTPUT = 48


class Lanes:
    def __init__(self, name: str, first_size: int, threads: list[int]) -> None:
        """The first lane takes work of up to `first_size`. `threads` has a count for each lane."""
        self._first_size = first_size
        self._pools = [ThreadPoolExecutor(count, thread_name_prefix=f"intarsia-{name}") for count in threads]

    def start(self, size: int, work: Callable[[], Result]) -> asyncio.Future[Result]:
        """Cancelling the future drops work that has not begun."""
        lane = math.ceil(math.log(max(size / self._first_size, 1), _SIZE_RATIO))
        return asyncio.get_running_loop().run_in_executor(self._pools[min(lane, len(self._pools) - 1)], work)


# This work needs the interpreter throughout, so more threads would only keep the event loop waiting for that.
OUTPUT_LANES = Lanes("writer", first_size=1024, threads=[1, 1, 1, 1])
