"""What a back end provides: a weight layout, a cache layout and ragged paged attention."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, Shaped

from intarsia.ops.attention import Attention
from intarsia.ops.linear import CustomMatrix, Matrix, linear


def raw_bits(dtype: np.dtype) -> np.dtype:
    """On a CPU, large 16-bit arrays are held as integers: XLA widens a whole float one to touch a part of it."""
    return np.dtype(f"uint{8 * dtype.itemsize}")


@struct.dataclass
class BitsMatrix(CustomMatrix):
    """A matrix held as `raw_bits`, so that one layer is widened at a time."""

    bits: Shaped[Array, "*layers out in"]
    dtype: np.dtype = struct.field(pytree_node=False)

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        return linear(x, self.bits.view(self.dtype))

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return self.bits[ids].view(self.dtype)

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, bits=self.bits[layer])


@dataclass(frozen=True)
class Backend(ABC):
    page_size: int
    cache_dtype: np.dtype
    on_cpu: bool
    # Tokens per tile of queries, and keys per round of the softmax. None leaves each to the back end's rule.
    block_queries: int | None = None
    block_keys: int | None = None

    name: ClassVar[str]

    @staticmethod
    def default_page_size(max_model_len: int) -> int:
        return 16

    @abstractmethod
    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        """One array for all layers, with the layer and the page as its first two axes."""

    @abstractmethod
    def attend(self, call: Attention, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        """The output and the updated cache."""

    def new_cache(self, spec: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(spec.shape, spec.dtype)

    def packed_spec(self, rows: int, columns: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, columns), raw_bits(dtype) if self.on_cpu else dtype)

    def pack(self, rows: Float[np.ndarray, "out in"]) -> np.ndarray:
        """Lays out a matrix. Blocks of a multiple of 256 rows may be packed apart and joined on axis 0."""
        return rows.view(raw_bits(rows.dtype)) if self.on_cpu else rows

    def matrix(self, packed: Array, shape: tuple[int, ...], dtype: np.dtype, may_round: bool = False) -> Matrix:
        """The weight leaf for what `pack` gave, with or without a leading layer axis.

        With `may_round`, a product may round its float32 input to the weights' type, where that is faster.
        """
        return BitsMatrix(packed, dtype) if self.on_cpu else packed
