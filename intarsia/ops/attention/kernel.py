"""What an attention kernel provides: a layout for the KV cache, and attention over it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.ops.attention.contract import AttentionCall


@dataclass(frozen=True)
class AttentionKernel(ABC):
    page_size: int
    cache_dtype: np.dtype
    on_cpu: bool
    # Tokens per tile of queries, and keys per round of the softmax. None leaves each to the kernel's rule.
    block_queries: int | None = None
    block_keys: int | None = None

    name: ClassVar[str]

    @staticmethod
    def default_page_size(max_model_len: int) -> int:
        return 16

    @abstractmethod
    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        """One array for several layers, with the layer and the page as its first two axes."""

    @abstractmethod
    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        """The output and the updated cache."""

    def new_cache(self, spec: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros(spec.shape, spec.dtype)
