"""What blocks compute with. Serving, training and the towers each have a context of their own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Float, Int

from intarsia.model.lora import LoraBatch
from intarsia.model.sharding import sum_shards
from intarsia.ops.matmul.linear import linear


@dataclass(frozen=True)
class PagedKV:
    """The state of an attention layer, its keys and values, and how they are read. The counts are over all shards."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None

    def shard_heads(self, shards: int) -> int:
        return self.heads // shards

    def shard_kv_heads(self, shards: int) -> int:
        """With more shards than KV heads, several shards each hold a copy of one."""
        return max(self.kv_heads // shards, 1)


@struct.dataclass
class Projection:
    """The weights of a linear layer."""

    weight: Any
    bias: Any = None
    lora: LoraBatch | None = None
    # True if each shard holds a share of the inputs, so that their outputs must be summed.
    is_row_parallel: bool = struct.field(pytree_node=False, default=False)


@dataclass(frozen=True)
class CurrentLayer:
    """The layer that is running: `indices[turn]`, since one traced body serves several equal layers."""

    indices: tuple[int, ...]
    turn: Int[Array, ""]
    state: PagedKV | None

    @property
    def index(self) -> Int[Array, ""]:
        return self.pick(range(self.indices[-1] + 1))

    def pick(self, by_layer: Sequence[int] | Mapping[int, int]) -> Int[Array, ""]:
        """This layer's entry in a table by layer index."""
        values = [by_layer[index] for index in self.indices]
        strides = {after - before for before, after in pairwise(values)}
        if len(strides) > 1:
            return jnp.asarray(values, jnp.int32)[self.turn]
        # Evenly spaced values spare each layer a look-up.
        stride = strides.pop() if strides else 0
        return values[0] + stride * self.turn if stride else jnp.int32(values[0])


@dataclass(kw_only=True)
class LayerContext(ABC):
    positions: Int[Array, "tokens axes"] | None = None
    # By `Rope` block. They are computed once a step, outside the loop over layers.
    rotary_tables: Mapping[Any, Array] = field(default_factory=dict)
    live: Int[Array, ""] | None = None  # tokens from here on are padding
    shards: int = 1
    # The arrays that layers update, such as the KV cache. The stack carries them through its loops.
    state: Any = None
    layer: CurrentLayer | None = None  # set by the stack

    def linear(self, projection: Projection, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        y = linear(x, projection.weight, live=self.live)
        if projection.lora is not None:
            y = projection.lora.add(x, y)
        if projection.is_row_parallel:
            y = sum_shards(y, self.shards)
        if projection.bias is not None:
            y = (y + projection.bias).astype(y.dtype)
        return y

    @abstractmethod
    def attend(
        self,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads head_dim"],
    ) -> Float[Array, "tokens heads head_dim"]:
        """As the current layer's `PagedKV` says."""

    def enter_layer(self, x: Array) -> Array:
        """Sees what each layer is about to get, and may record or change it."""
        return x

    @property
    def kv(self) -> PagedKV:
        assert self.layer and self.layer.state, "a block that attends must declare a PagedKV"
        return self.layer.state
