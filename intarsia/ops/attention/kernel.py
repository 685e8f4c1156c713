"""Defines what an attention kernel provides: a layout for the KV cache, and attention over it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Shaped

from intarsia.ops.attention.contract import AttentionCall, HeadShape, RaggedBatch

Unpacked = Shaped[Array, "pages page_size kv_heads head_dim"]


@dataclass(frozen=True)
class AttentionKernel(ABC):
    page_size: int
    cache_dtype: np.dtype
    on_cpu: bool
    # The kernel chooses a block size that is None.
    block_queries: int | None = None  # A tile of queries has this many tokens.
    block_keys: int | None = None  # An iteration of the online softmax takes this many keys.

    name: ClassVar[str]

    @property
    def rounds_float32(self) -> bool:
        """Returns True if the kernel computes in bfloat16 even on float32 queries."""
        return False

    @staticmethod
    def default_page_size(max_model_len: int) -> int:
        return 16

    @abstractmethod
    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        """Returns the spec of one cache array for several layers, with the layer and the page as its first two axes."""

    def plan(self, batch: RaggedBatch, window: Int[Array, ""], shape: HeadShape) -> Any:
        """Computes what a step's layers can share, because it depends on neither their arrays nor their page table."""
        return None

    @abstractmethod
    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        """Returns the output and the updated cache."""

    def unpack(self, pages: Array, kv_heads: int, head_dim: int) -> tuple[Unpacked, Unpacked]:
        """Extracts the keys and the values from some pages of one layer, in the type in which they are held.

        By default a token's keys come before its values.
        """
        both = pages.reshape(len(pages), self.page_size, 2, kv_heads, -1)[..., :head_dim]
        return both[:, :, 0], both[:, :, 1]

    def new_cache(self, spec: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(spec.shape, spec.dtype)
