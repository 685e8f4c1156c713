"""The `pallas-tpu` back end: its cache layout, block sizes and list of work.

A page is (kv_heads, page_size, width), and a row holds a token's key and then its value. So heads of 64 fill the
128 lanes exactly, and the head count, on an untiled axis, can be anything.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.ops.attention import tpu_attention, tpu_write
from intarsia.ops.attention.contract import AttentionCall, pieces_of, round_up
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.tpu_write import TILE_ROWS

_LANES = 128
_MOST_PAGES = 8192  # per request: two rows of the page table, twice buffered, are in scalar memory at a time
_KEY_BUFFER_BYTES, _QUERY_BUFFER_BYTES = 4 * 2**20, 8 * 2**20


@dataclass(frozen=True)
class TpuAttention(AttentionKernel):
    # On a CPU: True, or `pltpu.InterpretParams` for its checks of bounds and races.
    interpreter: Any = True

    name = "pallas-tpu"

    def __post_init__(self) -> None:
        if self.page_size % TILE_ROWS or (self.block_queries or 0) % TILE_ROWS:
            raise ValueError(f"pallas-tpu needs block_size and attention_block_queries in multiples of {TILE_ROWS}.")
        if (self.block_keys or 0) % self.page_size:
            raise ValueError(f"pallas-tpu needs attention_block_keys in multiples of block_size ({self.page_size}).")

    @staticmethod
    def default_page_size(max_model_len: int) -> int:
        """Large enough for an efficient DMA, and for the page table to fit scalar memory."""
        return max(64, round_up(-(-max_model_len // _MOST_PAGES), 64))

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layers, pages, kv_heads, self.page_size, 2 * _padded(head_dim)), self.cache_dtype)

    def block_sizes(self, call: AttentionCall) -> tuple[int, int]:
        """Tokens and keys per block: the largest powers of two, to 128 and 512, whose buffers fit their budgets."""
        (tokens, heads, head_dim), kv_heads = call.q.shape, call.k.shape[1]
        # Queries and outputs twice each, the float32 sums, and a peak and a total that each pad to all lanes.
        per_token = heads * (max(_padded(head_dim), _LANES) * (4 * call.q.dtype.itemsize + 4) + 8 * _LANES)
        per_key = 2 * kv_heads * 2 * _padded(head_dim) * self.cache_dtype.itemsize
        queries = self.block_queries or _power_of_two(_QUERY_BUFFER_BYTES // per_token, TILE_ROWS, 128)
        keys = self.block_keys or round_up(_power_of_two(_KEY_BUFFER_BYTES // per_key, 128, 512), self.page_size)
        return min(queries, round_up(tokens, TILE_ROWS)), keys

    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        batch, (tokens, heads, head_dim), kv_heads = call.batch, call.q.shape, call.k.shape[1]
        block_queries, block_keys = self.block_sizes(call)
        group, width, padded_tokens = heads // kv_heads, _padded(head_dim), round_up(tokens, block_queries)
        interpret = self.on_cpu and self.interpreter

        def pad(x: Array, lanes: int) -> Array:
            return jnp.pad(x, [(0, padded_tokens - tokens), (0, 0), (0, lanes - x.shape[2])])

        new = jnp.concatenate([pad(call.k, width), pad(call.v, width)], 2).swapaxes(0, 1).astype(cache.dtype)
        cache = tpu_write.write(batch, call.layer, new, cache, interpret)

        # A narrow query is padded with zeros and meets the whole row, key and value: the matrix unit is that wide.
        q = pad(call.q, max(width, _LANES)).reshape(padded_tokens, kv_heads, group, -1).swapaxes(0, 1)
        visible = jnp.stack([call.first_visible, batch.last_visible], 1)
        out = tpu_attention.attend(
            _work(call, block_queries, block_keys),
            call,
            q.reshape(kv_heads, padded_tokens * group, -1),
            jnp.repeat(jnp.pad(visible, [(0, padded_tokens - tokens), (0, 0)]), group, 0),
            cache,
            block_queries * group,
            block_keys,
            interpret,
        )
        out = out.reshape(kv_heads, padded_tokens, group, -1).swapaxes(0, 1).reshape(padded_tokens, heads, -1)
        return jnp.where(batch.tokens.is_live[:, None, None], out[:tokens, :, -width:][:, :, :head_dim], 0), cache


def _work(call: AttentionCall, block_queries: int, block_keys: int) -> tpu_attention.Work:
    """One item for each sequence in each block of the token axis."""
    batch, (tokens, heads, _), seqs = call.batch, call.q.shape, len(call.batch.kv_lens)
    starts, ends, group = batch.query_starts[:-1], batch.query_starts[1:], heads // call.k.shape[1]
    blocks = jnp.where(ends > starts, (ends - 1) // block_queries - starts // block_queries + 1, 0)
    # One spare item, as each looks at the next.
    seq, number, is_live = pieces_of(blocks, seqs + tokens // block_queries + 1)
    block = jnp.minimum(starts[seq] // block_queries + number, (tokens - 1) // block_queries)
    start = jnp.maximum(starts[seq], block * block_queries)
    end = jnp.minimum(ends[seq], (block + 1) * block_queries)
    # Both ends of what a token sees only grow along a sequence.
    first_key, last_key = call.first_visible[start], batch.last_visible[end - 1]
    rounds = last_key // block_keys - first_key // block_keys + 1
    first_row, end_row = ((token - block * block_queries) * group for token in (start, end))
    buffer = (jnp.cumsum(rounds) - rounds) % 2
    return tpu_attention.Work(is_live.sum()[None], block, seq, first_row, end_row, first_key, last_key, buffer)


def _padded(head_dim: int) -> int:
    return _LANES // 2 if head_dim <= _LANES // 2 else round_up(head_dim, _LANES)


def _power_of_two(at_most: int, least: int, most: int) -> int:
    return min(max(2 ** int(math.log2(max(at_most, 1))), least), most)
