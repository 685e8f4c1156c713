"""Spreads a pass over many rows across a few threads. NumPy and hashlib release the interpreter lock."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
_BYTES_PER_THREAD, _MOST_THREADS = 2**23, 4


def in_shares(work: Callable[[range], list[Item]], places: range, size: int) -> list[Item]:
    """`work(places)`, which reads `size` bytes."""
    if (threads := min(size // _BYTES_PER_THREAD, os.cpu_count() or 1, _MOST_THREADS)) <= 1:
        return work(places)
    shares = [places[len(places) * n // threads : len(places) * (n + 1) // threads] for n in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return [item for items in pool.map(work, shares) for item in items]
