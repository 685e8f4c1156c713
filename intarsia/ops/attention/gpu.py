"""The `pallas-gpu` back end: its cache layout, block sizes and tiles. What is particular to Triton is in triton.py.

A tile is some tokens of one sequence, times the query heads that share a KV head. The kernel runs twice: once for the
decodes, on tiles of one token, and once for the prefills, on large tiles. When the batch is small, each decode's keys
are split between several programs.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from intarsia.ops.attention import triton
from intarsia.ops.attention.contract import AttentionCall, ceil_div, clamp, ragged_index
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.xla import write_tokens

# One block of keys and values. Two pipeline stages of this size leave room in any GPU's shared memory.
_KEY_BLOCK_BYTES = 2**15
_MIN_BLOCK_KEYS = 16
_MAX_BLOCK_KEYS = 128
# A prefill tile has half as many queries if one head of one token is larger than this.
_NARROW_HEAD_BYTES = 256
_PREFILL_TILE_QUERIES = 64
# Enough to give each multiprocessor a few programs, even when most of a bucket is padding.
_TARGET_PROGRAMS = 2048
_MAX_SPLITS = 16


@dataclass(frozen=True)
class GpuAttention(AttentionKernel):
    name = "pallas-gpu"

    def __post_init__(self) -> None:
        if self.block_keys and (self.block_keys < _MIN_BLOCK_KEYS or self.block_keys.bit_count() > 1):
            raise ValueError("pallas-gpu needs attention_block_keys to be a power of two from 16 up.")

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layers, pages, self.page_size, 2, kv_heads, head_dim), self.cache_dtype)

    def block_sizes(self, call: AttentionCall) -> tuple[int, int, int]:
        """Returns the tokens per prefill tile, the keys per block, and the number of splits of a decode."""
        tokens, kv_heads, head_dim = call.k.shape
        head_bytes = pl.next_power_of_2(head_dim) * call.q.dtype.itemsize

        tile_queries = _PREFILL_TILE_QUERIES
        if head_bytes > _NARROW_HEAD_BYTES:
            tile_queries //= 2
        block_queries = self.block_queries or max(tile_queries // call.group_size, 1)

        keys_that_fit = _KEY_BLOCK_BYTES // (2 * head_bytes)
        block_keys = self.block_keys or clamp(keys_that_fit, _MIN_BLOCK_KEYS, _MAX_BLOCK_KEYS)

        splits = clamp(_TARGET_PROGRAMS // (tokens * kv_heads), 1, _MAX_SPLITS)
        return block_queries, block_keys, splits

    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        cache = write_tokens(call, cache, self.cache_dtype)
        batch = call.batch
        block_queries, block_keys, decode_splits = self.block_sizes(call)

        def run_kernel(counts: Int[Array, " seqs"], tile_tokens: int, max_tiles: int, splits: int) -> Array:
            tiles = _cut_into_tiles(batch.query_starts, counts, tile_tokens, max_tiles)
            partial_outs, log_totals = triton.attend(call, cache, tiles, tile_tokens, block_keys, splits, self.on_cpu)
            if call.sinks is not None:  # a sink is one more split, whose output is zero
                log_totals = jnp.concatenate([log_totals, jnp.broadcast_to(call.sinks, log_totals[:1].shape)])
            elif splits == 1:
                return partial_outs[0]
            split_weights = jax.nn.softmax(log_totals, axis=0)[:splits]
            return (partial_outs * split_weights[..., None]).sum(0).astype(call.q.dtype)

        tokens = len(call.q)
        seqs = len(batch.kv_lens)
        is_decode = batch.counts == 1
        out = run_kernel(is_decode.astype(jnp.int32), tile_tokens=1, max_tiles=seqs, splits=decode_splits)
        if tokens > 1:
            # A prefill has at least two tokens, and at most one tile that is not full.
            max_prefills = min(seqs, tokens // 2)
            max_tiles = max_prefills + tokens // block_queries
            prefill_counts = jnp.where(is_decode, 0, batch.counts)
            prefill_out = run_kernel(prefill_counts, tile_tokens=block_queries, max_tiles=max_tiles, splits=1)
            out = jnp.where(is_decode[batch.tokens.seq, None, None], out, prefill_out)
        return jnp.where(batch.tokens.is_live[:, None, None], out, 0), cache


def _cut_into_tiles(
    query_starts: Int[Array, " seqs+1"], counts: Int[Array, " seqs"], tile_tokens: int, max_tiles: int
) -> triton.Tiles:
    """A sequence whose count is 0 gets no tiles."""
    seq, offset, is_live = ragged_index(ceil_div(counts, tile_tokens), max_tiles)
    start = query_starts[seq] + offset * tile_tokens
    end = jnp.minimum(start + tile_tokens, query_starts[seq + 1])
    return triton.Tiles(seq, start, end=jnp.where(is_live, end, 0))
