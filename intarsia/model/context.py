"""Defines the context that blocks compute with. Serving, training and the towers each have one of their own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Int

from intarsia.model.sharding import sum_shards
from intarsia.ops.experts.contract import ExpertKernel, Pairs, grouped_linear
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.matmul.linear import Stacked, linear
from intarsia.ops.recurrent.contract import RecurrentInputs
from intarsia.ops.tokenwise.lora import ExpertLoraBatch, LoraBatch
from intarsia.ops.tokenwise.xla import Tokenwise


@dataclass(frozen=True)
class PagedKV:
    """The state of an attention layer, its keys and values, and how they are read. The counts are over all shards."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    is_shared: bool = False  # If True, it uses the cache of the last layer with this window that has one of its own.
    is_causal: bool = False  # If True, the layer stays causal even within a bidirectional span.
    is_latent: bool = False  # If True, a key and a value are the halves of a latent, which serves as both.

    @property
    def query_dim(self) -> int:
        return 2 * self.head_dim if self.is_latent else self.head_dim

    def shard_heads(self, shards: int) -> int:
        return self.heads // shards

    def shard_kv_heads(self, shards: int) -> int:
        """Counts one shard's KV heads. With more shards than KV heads, several shards each hold a copy of one."""
        return max(self.kv_heads // shards, 1)


@dataclass(frozen=True, order=True)
class SlotState:
    """The state of a recurrent layer, whose size does not grow with the context. The counts are over all shards."""

    conv_channels: int
    conv_width: int
    # These describe the recurrence, if the layer has one.
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    has_delta_rule: bool = False
    groups: int | None = None  # If set, the channels have a query and a key for each of this many groups of heads.

    def shard_conv_channels(self, shards: int) -> int:
        """Counts one shard's channels. With more shards than groups, several shards each hold a copy of one group."""
        copies = max(shards - self.groups, 0) if self.groups else 0
        return (self.conv_channels + 2 * self.key_dim * copies) // shards


State = PagedKV | SlotState


@struct.dataclass
class Projection:
    """The weights of a linear layer."""

    weight: Any
    bias: Any = None
    lora: LoraBatch | None = None
    # If True, each shard holds a share of the inputs, so their outputs must be summed.
    is_row_parallel: bool = struct.field(pytree_node=False, default=False)


@struct.dataclass
class ExpertProjection(Stacked):
    """The weights of one linear layer in every expert of every layer."""

    weight: Any
    bias: Any = None
    is_row_parallel: bool = struct.field(pytree_node=False, default=False)
    layer: Int[Array, ""] | None = None
    lora: ExpertLoraBatch | None = None

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, layer=layer)


@dataclass(frozen=True)
class CurrentLayer:
    """The layer that is running: `indices[turn]`, since one traced body serves several equal layers."""

    indices: tuple[int, ...]
    turn: Int[Array, ""]
    state: State | None
    is_unrolled: bool = False

    @property
    def index(self) -> Int[Array, ""]:
        return self.pick_at_run_time(range(self.indices[-1] + 1))

    def pick_at_run_time(self, by_layer: Sequence[int] | Mapping[int, int]) -> Int[Array, ""]:
        """Picks as `pick` does, but hides the number from the compiler.

        XLA would build it into the kernels that use it, and so compile those anew for each unrolled layer.
        """
        value = self.pick(by_layer)
        return lax.optimization_barrier(value) if self.is_unrolled else value

    def pick(self, by_layer: Sequence[int] | Mapping[int, int]) -> Int[Array, ""]:
        """Returns this layer's entry in a table by layer index."""
        values = [by_layer[index] for index in self.indices]
        strides = {after - before for before, after in pairwise(values)}
        if len(strides) > 1:
            return jnp.asarray(values, jnp.int32)[self.turn]
        # Evenly spaced values spare each layer a look-up.
        stride = strides.pop() if strides else 0
        if not stride:
            return jnp.int32(values[0])
        return values[0] + stride * self.turn


@dataclass(kw_only=True)
class LayerContext(ABC):
    ids: Int[Array, " tokens"] | None = None  # These are for a model that reads ids beside its rows.
    positions: Int[Array, "tokens axes"] | None = None
    # Each `Rope` block has a table. They are computed once a step, outside the loop over layers.
    rotary_tables: Mapping[Any, Array] = field(default_factory=dict)
    live: Int[Array, ""] | None = None  # Tokens from here on are padding.
    shards: int = 1
    defers_all_reduce: bool = False  # `without_all_reduce` sets this.
    expert_kernel: ExpertKernel = field(default_factory=XlaExperts)
    tokenwise: Tokenwise = field(default_factory=Tokenwise)
    # These are the arrays that layers update, such as the KV cache. The stack carries them through its loops.
    state: Any = None
    # Blocks leave values here for later layers of the same step. The names and shapes are set before the first layer.
    carried: dict[str, Any] = field(default_factory=dict)
    layer: CurrentLayer | None = None  # The stack sets this.
    singled_out: frozenset[int] = frozenset()  # In an unrolled stack, each of these layers is traced on its own.

    def linear(self, projection: Projection, x: Float[Array, "tokens in"]) -> Float[Array, "tokens out"]:
        y = linear(x, projection.weight, live=self.live)
        if projection.lora is not None:
            y = self.tokenwise.add_lora(projection.lora, x, y)
        if projection.is_row_parallel:
            y = self.all_reduce(y)
        if projection.bias is None:
            return y
        if projection.is_row_parallel and self.defers_all_reduce:  # Every shard adds the bias.
            return (y + projection.bias / self.shards).astype(y.dtype)
        return (y + projection.bias).astype(y.dtype)

    def all_reduce(self, x: Array) -> Array:
        """Sums the shards' partial results, unless an outer block is going to."""
        return x if self.defers_all_reduce else sum_shards(x, self.shards)

    def without_all_reduce(self) -> Self:
        """Returns a context in which blocks give this shard's partial result, so that one all-reduce can sum several.

        Those blocks must keep no state, and all that they do after a row-parallel layer must be linear.
        """
        return replace(self, defers_all_reduce=True)

    def expert_linear(
        self, projection: ExpertProjection, x: Float[Array, "pairs in"], pairs: Pairs
    ) -> Float[Array, "pairs out"]:
        """Applies each pair's expert to it, in float32.

        If the projection is row-parallel, the caller sums the shards, once it has summed each token's pairs.
        """
        assert projection.layer is not None
        first = projection.layer * len(pairs.group_sizes)
        y = grouped_linear(self.expert_kernel, x, projection.weight, first, pairs)
        if projection.lora is not None:
            y = self.tokenwise.add_expert_lora(projection.lora, x, y, first, pairs)
        if projection.bias is not None:
            copies = self.shards if projection.is_row_parallel else 1
            y += projection.bias[first + pairs.expert] / copies
        return y

    @abstractmethod
    def attend(
        self,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads head_dim"],
        sinks: Float[Array, " heads"] | None = None,
    ) -> Float[Array, "tokens heads head_dim"]:
        """Attends as the current layer's `PagedKV` says."""

    def convolve(self, x: Float[Array, "tokens channels"], filters: Float[Array, "width channels"]) -> Array:
        """Convolves each channel causally, in float32. The current layer must declare a `SlotState`."""
        raise TypeError(f"{type(self).__name__} keeps no recurrent state.")

    def recur(self, inputs: RecurrentInputs) -> Float[Array, "tokens heads value_dim"]:
        """Runs the gated recurrence. The current layer must declare a `SlotState`."""
        raise TypeError(f"{type(self).__name__} keeps no recurrent state.")

    def cached_keys_and_values(self, layer: int) -> tuple[Array, Array]:
        """Returns the keys and the values that a layer's cache holds at the tokens' own positions."""
        raise TypeError(f"{type(self).__name__} keeps no cache.")

    def enter_layer(self, x: Array) -> Array:
        """Sees what each layer is about to get, and may record or change it."""
        return x

    def leave_layers(self, x: Array, count: int) -> Array:
        """Sees what the final norm is about to get after `count` layers, and may record or change it."""
        return x

    @property
    def kv(self) -> PagedKV:
        assert self.layer and isinstance(self.layer.state, PagedKV), "a block that attends must declare a PagedKV"
        return self.layer.state
