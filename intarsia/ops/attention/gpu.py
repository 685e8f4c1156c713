"""The `pallas-gpu` back end: its cache layout, block sizes and tiles. What is particular to Triton is in triton.py.

A tile is some tokens of one sequence, times the query heads that share a KV head. The kernel runs twice: on small
tiles for the decodes, whose keys are split between programs when the batch is small, and on large ones for the rest.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from intarsia.ops.attention import triton
from intarsia.ops.attention.contract import AttentionCall, pieces_of
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.xla import write_tokens

_KEY_BLOCK_BYTES = 2**15  # keys and values; two stages of it leave room in any GPU's shared memory
_PROGRAMS, _MOST_SPLITS = 2048, 16  # a few programs for each multiprocessor, even when most of a bucket is padding


@dataclass(frozen=True)
class GpuAttention(AttentionKernel):
    name = "pallas-gpu"

    def __post_init__(self) -> None:
        if self.block_keys and (self.block_keys < 16 or self.block_keys.bit_count() > 1):
            raise ValueError("pallas-gpu needs attention_block_keys to be a power of two from 16 up.")

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layers, pages, self.page_size, 2, kv_heads, head_dim), self.cache_dtype)

    def block_sizes(self, call: AttentionCall) -> tuple[int, int, int]:
        """Tokens per prefill tile, keys per round, and the splits of a decode."""
        (tokens, heads, head_dim), kv_heads = call.q.shape, call.k.shape[1]
        row_bytes = pl.next_power_of_2(head_dim) * call.q.dtype.itemsize
        queries = self.block_queries or max((64 if row_bytes <= 256 else 32) // (heads // kv_heads), 1)
        keys = self.block_keys or min(max(_KEY_BLOCK_BYTES // (2 * row_bytes), 16), 128)
        return queries, keys, min(max(_PROGRAMS // (tokens * kv_heads), 1), _MOST_SPLITS)

    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        cache, batch = write_tokens(call, cache, self.cache_dtype), call.batch
        block_queries, block_keys, splits = self.block_sizes(call)

        def run(counts: Int[Array, " seqs"], tile_tokens: int, most_tiles: int, splits: int) -> Array:
            seq, number, is_live = pieces_of(-(-counts // tile_tokens), most_tiles)
            start = batch.query_starts[seq] + number * tile_tokens
            end = jnp.where(is_live, jnp.minimum(start + tile_tokens, batch.query_starts[seq + 1]), 0)
            tiles = triton.Tiles(seq, start, end)
            parts, log_totals = triton.attend(call, cache, tiles, tile_tokens, block_keys, splits, self.on_cpu)
            if splits == 1:
                return parts[0]
            return (parts * jax.nn.softmax(log_totals, 0)[..., None]).sum(0).astype(call.q.dtype)

        tokens, seqs, is_decode = len(call.q), len(batch.kv_lens), batch.counts == 1
        out = run(is_decode.astype(jnp.int32), 1, seqs, splits)
        if tokens > 1:
            most_tiles = min(seqs, tokens // 2) + tokens // block_queries
            prefills = run(jnp.where(is_decode, 0, batch.counts), block_queries, most_tiles, 1)
            out = jnp.where(is_decode[batch.tokens.seq, None, None], out, prefills)
        return jnp.where(batch.tokens.is_live[:, None, None], out, 0), cache
