"""What a back end provides: a weight layout, a cache layout and ragged paged attention."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from intarsia.ops.linear import Matrix

NO_WINDOW = 2**30


def raw_bits(dtype: np.dtype) -> np.dtype:
    """Large 16-bit arrays are held as integers: XLA's CPU compiler widens a whole float one to touch a part."""
    return np.dtype(f"uint{8 * dtype.itemsize}")


@struct.dataclass
class RaggedBatch:
    """Where a step's tokens belong.

    Sequence `s` owns tokens `query_starts[s]:query_starts[s + 1]`, which are the last of its `kv_lens[s]`
    positions. Unused sequences own none, and tokens from `query_starts[-1]` on are padding.
    """

    page_table: Int[Array, "seqs max_pages"]
    kv_lens: Int[Array, " seqs"]
    query_starts: Int[Array, " seqs+1"]
    # A token's own position, or the end of its span if the span attends in both directions.
    last_visible: Int[Array, " tokens"]


@dataclass(frozen=True)
class Backend(ABC):
    page_size: int
    cache_dtype: np.dtype

    name: ClassVar[str]
    default_page_size: ClassVar[int] = 16

    @abstractmethod
    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        """One array for all layers, with the layer and the page as its first two axes."""

    @abstractmethod
    def attend(
        self,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads head_dim"],
        cache: Array,
        layer: Int[Array, ""],
        window: Int[Array, ""],
        *,
        batch: RaggedBatch,
        scale: float,
        soft_cap: float | None,
    ) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        """Writes `k` and `v` into the cache, in place, and attends over it.

        The token at position p sees positions from p - window + 1 to its `last_visible`. Every other slot
        may hold anything, NaN included. Padding tokens write nothing and give zeros.
        """

    def new_cache(self, spec: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(spec.shape, spec.dtype)

    def packed_spec(self, rows: int, columns: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, columns), dtype)

    def pack(self, rows: Float[np.ndarray, "out in"]) -> np.ndarray:
        """Lays out a matrix. Blocks of a multiple of 256 rows may be packed apart and joined on axis 0."""
        return rows

    def matrix(self, packed: Array, rows: int, dtype: np.dtype) -> Matrix:
        """The weight leaf for what `pack` gave, with or without a leading layer axis."""
        return packed
