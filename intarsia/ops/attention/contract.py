"""The attention contract that every back end keeps, and the index arithmetic that they share."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

NO_WINDOW = 2**30
# Where an online softmax starts: finite, so that a row that sees no key in a block gives zeros and not NaN.
LOWEST_SCORE = -1e30


@struct.dataclass
class RaggedBatch:
    """Where a step's tokens belong.

    Sequence `s` owns tokens `query_starts[s]:query_starts[s + 1]`, which are the last of its `kv_lens[s]`
    positions. Unused sequences own none, and tokens from `query_starts[-1]` on are padding.
    """

    page_table: Int[Array, "seqs max_pages"]
    kv_lens: Int[Array, " seqs"]
    query_starts: Int[Array, " seqs+1"]
    # A token's own position, or the end of its span if that attends in both directions. It never falls.
    last_visible: Int[Array, " tokens"]

    @property
    def counts(self) -> Int[Array, " seqs"]:
        return jnp.diff(self.query_starts)

    @property
    def tokens(self) -> "Pieces":
        return pieces_of(self.counts, len(self.last_visible))

    @property
    def positions(self) -> Int[Array, " tokens"]:
        tokens = self.tokens
        return (self.kv_lens - self.counts)[tokens.seq] + tokens.number


@struct.dataclass
class AttentionCall:
    """One layer's attention for one step.

    A back end writes `k` and `v` into the cache, in place, and attends over it. The token at position p sees the
    positions from p - window + 1 to its `last_visible`. Every other slot may hold anything, NaN included. Padding
    tokens write nothing and give zeros.
    """

    batch: RaggedBatch
    scale: float = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False)
    q: Float[Array, "tokens heads head_dim"]
    k: Float[Array, "tokens kv_heads head_dim"]
    v: Float[Array, "tokens kv_heads head_dim"]
    layer: Int[Array, ""]
    window: Int[Array, ""]

    @property
    def first_visible(self) -> Int[Array, " tokens"]:
        return jnp.maximum(self.batch.positions - self.window + 1, 0)


class Pieces(NamedTuple):
    """A flat list of the sequences' pieces, be they tokens or tiles: whose each is, and which of its own."""

    seq: Int[Array, " pieces"]
    number: Int[Array, " pieces"]
    is_live: Bool[Array, " pieces"]


def pieces_of(counts: Int[Array, " seqs"], length: int) -> Pieces:
    """Pieces past the live ones continue the last sequence."""
    ends, pieces = jnp.cumsum(counts), jnp.arange(length)
    seq = jnp.searchsorted(ends[:-1], pieces, side="right", method="compare_all")
    return Pieces(seq, pieces - (ends - counts)[seq], pieces < ends[-1])


def scaled(products: Array, scale: float, soft_cap: float | None) -> Array:
    return soft_cap * jnp.tanh(products * (scale / soft_cap)) if soft_cap else products * scale


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
