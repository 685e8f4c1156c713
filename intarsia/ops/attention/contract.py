"""Defines the attention contract that every back end keeps, and the index arithmetic that they share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

NO_WINDOW = 2**30
# An online softmax starts from this peak. It is finite, so that a query that sees no key in a block gives zeros, not
# NaN.
LOWEST_SCORE = -1e30


@struct.dataclass
class RaggedBatch:
    """Says where a step's tokens belong.

    Sequence `s` owns tokens `query_starts[s]:query_starts[s + 1]`, which are the last of its `kv_lens[s]`
    positions. Unused sequences own none, and tokens from `query_starts[-1]` on are padding.
    """

    page_table: Int[Array, "seqs max_pages"]
    kv_lens: Int[Array, " seqs"]
    query_starts: Int[Array, " seqs+1"]
    # This is a token's own position, or the last position of its span if that is bidirectional. It never decreases
    # along a sequence.
    last_visible: Int[Array, " tokens"]
    # No token sees a position before this one. No token may lie before it either.
    first_key: int = struct.field(pytree_node=False, default=0)

    def first_visible(self, window: Int[Array, ""]) -> Int[Array, " tokens"]:
        return jnp.maximum(self.positions - window + 1, self.first_key)

    @property
    def counts(self) -> Int[Array, " seqs"]:
        """Returns the number of tokens that each sequence has in this step."""
        return jnp.diff(self.query_starts)

    @property
    def tokens(self) -> "RaggedIndex":
        return ragged_index(self.counts, len(self.last_visible))

    @property
    def positions(self) -> Int[Array, " tokens"]:
        tokens = self.tokens
        cached_lens = self.kv_lens - self.counts
        return cached_lens[tokens.seq] + tokens.offset


class HeadShape(NamedTuple):
    """The shape of a layer's attention on one shard."""

    heads: int
    kv_heads: int
    head_dim: int
    dtype: np.dtype  # This is the queries' type.
    is_latent: bool = False  # If True, a query is twice as wide as `head_dim`.

    @property
    def query_dim(self) -> int:
        return 2 * self.head_dim if self.is_latent else self.head_dim

    @property
    def group_size(self) -> int:
        """Returns the number of query heads that share each KV head."""
        return self.heads // self.kv_heads


@struct.dataclass
class AttentionCall:
    """One layer's attention for one step.

    A back end writes `k` and `v` into the cache, in place, and attends over it. The token at position p sees the
    positions from p - window + 1 to its `last_visible`. The rest of the cache may hold anything, NaN included.
    Padding tokens write nothing and give zeros.

    In latent attention there is one KV head, and `k` and `v` are the two halves of a position's latent. The whole
    latent serves as the key and as the value. So the queries and the output are twice as wide as `k`.
    """

    batch: RaggedBatch
    scale: float = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False)
    q: Float[Array, "tokens heads head_dim"]
    k: Float[Array, "tokens kv_heads head_dim"]
    v: Float[Array, "tokens kv_heads head_dim"]
    layer: Int[Array, ""]
    window: Int[Array, ""]
    # Each head's sink is a score that joins the softmax's total and has no value.
    sinks: Float[Array, " heads"] | None = None
    plan: Any = None  # The kernel's `plan` gave this for the batch, window and shape. If it is None, it is made again.

    @property
    def is_latent(self) -> bool:
        return self.q.shape[2] == 2 * self.k.shape[2]

    @property
    def head_shape(self) -> HeadShape:
        return HeadShape(self.q.shape[1], self.k.shape[1], self.k.shape[2], self.q.dtype, self.is_latent)

    @property
    def group_size(self) -> int:
        return self.head_shape.group_size

    @property
    def first_visible(self) -> Int[Array, " tokens"]:
        return self.batch.first_visible(self.window)


class RaggedIndex(NamedTuple):
    """A flat index of items, such as tokens or tiles, of which each sequence has a different number."""

    seq: Int[Array, " items"]  # This sequence owns the item.
    offset: Int[Array, " items"]  # This is the item's index within that sequence.
    is_live: Bool[Array, " items"]  # This is False for padding.


def ragged_index(counts: Int[Array, " seqs"], length: int) -> RaggedIndex:
    """Lays the sequences' items end to end, and pads them to `length`. Padding continues the last sequence."""
    ends = jnp.cumsum(counts)
    starts = ends - counts
    items = jnp.arange(length)
    seq = jnp.searchsorted(ends[:-1], items, side="right", method="compare_all")
    return RaggedIndex(seq, offset=items - starts[seq], is_live=items < ends[-1])


def scale_scores(products: Array, scale: float, soft_cap: float | None) -> Array:
    """Turns products of queries and keys into attention scores."""
    if soft_cap:
        return soft_cap * jnp.tanh(products * (scale / soft_cap))
    return products * scale
