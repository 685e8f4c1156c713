"""Gives the `pallas-tpu` back end its cache layout, block sizes and list of work.

A page is (kv_heads, page_size, width), and its last axis holds a token's key and then its value. So heads of 64 fill
the 128 lanes exactly. The head count can be anything, because its axis is not tiled. In latent attention, the kernel
takes all of that axis as the key, and again as the value.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from intarsia.ops.attention import tpu_attention, tpu_write
from intarsia.ops.attention.contract import AttentionCall, HeadShape, ragged_index
from intarsia.ops.attention.kernel import AttentionKernel
from intarsia.ops.attention.padding import PaddedColumns, pad_heads
from intarsia.ops.dtypes import narrowed
from intarsia.ops.integers import ceil_div, clamp, round_up
from intarsia.ops.tpu_layout import LANES

_MIN_DEFAULT_PAGE_SIZE = 64  # This is large enough for an efficient DMA.
# Scalar memory must hold the page tables of two sequences at a time, both double-buffered.
_MAX_PAGES_PER_SEQ = 8192

# With the keys' buffers, and about 10 MiB for one KV head's scores and their temporaries, this fits the kernel's VMEM.
_QUERY_BUFFER_BYTES = 24 * 2**20
_MAX_BLOCK_TOKENS = 256
# The limit is for each KV head. A byte of bfloat16 cache then serves this many FLOP, and a v6e needs 560 to keep busy.
_MAX_BLOCK_QUERIES = 1024
_KEY_BUFFER_BYTES = 4 * 2**20
_MIN_BLOCK_KEYS = 128
_MAX_BLOCK_KEYS = 512


@dataclass(frozen=True)
class TpuAttention(AttentionKernel):
    # On a CPU this is True, or `pltpu.InterpretParams` for its checks of bounds and races.
    interpreter: Any = True

    name = "pallas-tpu"

    def __post_init__(self) -> None:
        tile = tpu_write.tile_slots(self.cache_dtype)
        if self.page_size % tile or (self.block_queries or 0) % tile:
            raise ValueError(f"pallas-tpu needs block_size and attention_block_queries in multiples of {tile}.")
        if (self.block_keys or 0) % self.page_size:
            raise ValueError(f"pallas-tpu needs attention_block_keys in multiples of block_size ({self.page_size}).")

    @staticmethod
    def default_page_size(max_model_len: int) -> int:
        """Returns a page size that grows with the context, so that a page table always fits scalar memory."""
        needed = ceil_div(max_model_len, _MAX_PAGES_PER_SEQ)
        return max(_MIN_DEFAULT_PAGE_SIZE, round_up(needed, _MIN_DEFAULT_PAGE_SIZE))

    def cache_spec(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> jax.ShapeDtypeStruct:
        shape = (layers, pages, kv_heads, self.page_size, 2 * _padded_head_dim(head_dim))
        return jax.ShapeDtypeStruct(shape, self.cache_dtype)

    def unpack(self, pages: Array, kv_heads: int, head_dim: int) -> tuple[Array, Array]:
        by_token = pages.swapaxes(1, 2)
        return by_token[..., :head_dim], by_token[..., _padded_head_dim(head_dim) :][..., :head_dim]

    def block_sizes(self, call: AttentionCall) -> tuple[int, int]:
        """Returns the tokens and the keys per block: the largest powers of two whose buffers fit their budgets."""
        tokens, heads, _ = call.q.shape
        _, kv_heads, head_dim = call.k.shape
        padded_dim = _padded_head_dim(head_dim)

        lanes = _columns(call.head_shape).width
        io_bytes = 2 * 2 * lanes * call.q.dtype.itemsize  # The query and the output are both double-buffered.
        # The sums, the peak and the total are in float32, and the last two pad to all lanes.
        softmax_bytes = 4 * (lanes + 2 * LANES)
        sink_bytes = 0 if call.sinks is None else 2 * 4 * LANES  # The sinks are padded likewise, and double-buffered.
        tokens_that_fit = _QUERY_BUFFER_BYTES // (heads * (io_bytes + softmax_bytes + sink_bytes))
        tokens_that_fit = min(tokens_that_fit, _MAX_BLOCK_QUERIES // call.group_size)
        tile = tpu_write.tile_slots(self.cache_dtype)
        least_tokens = tile
        if call.is_latent:  # With 128 heads, the queries of a whole tile of tokens would outgrow VMEM.
            least_tokens = tpu_attention.aligned_queries(heads) // heads
        default_tokens = clamp(_floor_power_of_two(tokens_that_fit), least_tokens, _MAX_BLOCK_TOKENS)
        block_tokens = min(self.block_queries or default_tokens, round_up(tokens, tile))

        kv_bytes = kv_heads * 2 * padded_dim * self.cache_dtype.itemsize
        keys_that_fit = _KEY_BUFFER_BYTES // (2 * kv_bytes)  # The keys and values are double-buffered.
        default_keys = clamp(_floor_power_of_two(keys_that_fit), _MIN_BLOCK_KEYS, _MAX_BLOCK_KEYS)
        block_keys = self.block_keys or round_up(default_keys, self.page_size)
        return block_tokens, block_keys

    def attend(self, call: AttentionCall, cache: Array) -> tuple[Float[Array, "tokens heads head_dim"], Array]:
        batch = call.batch
        tokens, heads, _ = call.q.shape
        kv_heads = call.k.shape[1]
        group_size = call.group_size
        block_tokens, block_keys = self.block_sizes(call)
        columns = _columns(call.head_shape)
        padded_tokens = round_up(tokens, math.lcm(block_tokens, tpu_write.tile_slots(self.cache_dtype)))
        token_padding = (0, padded_tokens - tokens)
        interpret = self.interpreter if self.on_cpu else False

        def pad_tokens(x: Float[Array, "tokens heads lanes"]) -> Float[Array, "padded_tokens heads lanes"]:
            return jnp.pad(x, [token_padding, (0, 0), (0, 0)])

        new_kv = jnp.concatenate([pad_tokens(pad_heads(x, columns.held_dim)) for x in (call.k, call.v)], axis=2)
        new_kv = narrowed(new_kv.swapaxes(0, 1), self.cache_dtype)
        cache = tpu_write.write(batch, call.layer, new_kv, cache, interpret)

        q = pad_tokens(columns.pad_queries(call.q))
        q = q.reshape(padded_tokens, kv_heads, group_size, -1).swapaxes(0, 1)
        q = q.reshape(kv_heads, padded_tokens * group_size, -1)

        visible = jnp.stack([call.first_visible, batch.last_visible], axis=1)
        visible = jnp.pad(visible, [token_padding, (0, 0)])
        visible = jnp.repeat(visible, group_size, axis=0)

        work = _list_work(call, block_tokens, block_keys)
        sinks = None
        if call.sinks is not None:  # Every block of queries has its heads in the same order.
            sinks = jnp.tile(call.sinks.reshape(kv_heads, group_size), (1, block_tokens))[:, :, None]
        block_queries = block_tokens * group_size
        out = tpu_attention.attend(work, call, q, visible, sinks, cache, block_queries, block_keys, interpret)

        out = out.reshape(kv_heads, padded_tokens, group_size, -1).swapaxes(0, 1)
        out = out.reshape(padded_tokens, heads, -1)
        out = columns.unpad_output(out[:tokens])
        return jnp.where(batch.tokens.is_live[:, None, None], out, 0), cache


def _list_work(call: AttentionCall, block_tokens: int, block_keys: int) -> tpu_attention.Work:
    """Lists one item for each sequence in each block of the token axis."""
    batch = call.batch
    tokens = len(call.q)
    seqs = len(batch.kv_lens)
    seq_starts = batch.query_starts[:-1]
    seq_ends = batch.query_starts[1:]

    blocks_spanned = (seq_ends - 1) // block_tokens - seq_starts // block_tokens + 1
    items_per_seq = jnp.where(seq_ends > seq_starts, blocks_spanned, 0)
    max_items = seqs + tokens // block_tokens + 1  # One item is spare, because each item looks at the next.
    seq, offset, is_live = ragged_index(items_per_seq, max_items)

    last_block = (tokens - 1) // block_tokens
    block = jnp.minimum(seq_starts[seq] // block_tokens + offset, last_block)
    block_start = block * block_tokens
    start = jnp.maximum(seq_starts[seq], block_start)
    end = jnp.minimum(seq_ends[seq], (block + 1) * block_tokens)

    # Neither bound decreases along a sequence, so an item's first and last tokens give its range of keys.
    first_key = call.first_visible[start]
    last_key = batch.last_visible[end - 1]
    key_blocks = last_key // block_keys - first_key // block_keys + 1
    earlier_key_blocks = jnp.cumsum(key_blocks) - key_blocks
    return tpu_attention.Work(
        length=is_live.sum()[None],
        block=block,
        seq=seq,
        first_query=(start - block_start) * call.group_size,
        end_query=(end - block_start) * call.group_size,
        first_key=first_key,
        last_key=last_key,
        first_buffer=earlier_key_blocks % 2,
    )


def _padded_head_dim(head_dim: int) -> int:
    return round_up(head_dim, LANES // 2)  # The key and the value fill whole lanes together.


def _columns(shape: HeadShape) -> PaddedColumns:
    return PaddedColumns(shape, _padded_head_dim(shape.head_dim), LANES)


def _floor_power_of_two(size: int) -> int:
    return 2 ** int(math.log2(max(size, 1)))
