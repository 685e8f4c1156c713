"""What this device reaches with plain XLA: the limits that kernels and serving are measured against."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Roofline(NamedTuple):
    bandwidth: float  # bytes read per second
    rate: float  # FLOP per second

    @classmethod
    def measure(cls, size: int, dtype: np.dtype) -> "Roofline":
        """With matrices of `size` a side, and a block that is far larger than any cache."""
        block, square = jnp.ones((8 * size, min(4 * size, 8192)), jnp.float32), jnp.ones((size, size), dtype)
        reading, multiplying = (
            best_seconds(jax.jit(lambda x: x.sum(1)), block),
            best_seconds(jax.jit(jnp.matmul), square, square),
        )
        return cls(block.nbytes / reading, 2 * size**3 / multiplying)

    def __str__(self) -> str:
        return (
            f"Measured with plain XLA: reading {self.bandwidth / 1e9:,.0f} GB/s, matmul {self.rate / 1e9:,.0f} GFLOP/s"
        )


def best_seconds(function: Callable[..., Array], *arguments: Any) -> float:
    """The best of a few calls, after one that compiles."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        function(*arguments).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times[1:])
