"""Shares out a step's attention between a GPU's programs. The plan is made once, and every layer follows it.

A tile is some tokens of one sequence, times the query heads that share a KV head. A prefill is cut into tiles, each
of which takes all its keys. A decode is one tile, and its keys are cut into splits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from intarsia.ops.attention.contract import RaggedBatch, RaggedIndex, ceil_div, ragged_index

# The keys of all decodes together are cut about this often. With 8 KV heads, each multiprocessor gets 4 programs.
_SPLITS_PER_STEP = 64
_MIN_SPLIT_KEYS = 128  # a shorter split spends more on starting than on reading


class BlockSizes(NamedTuple):
    tile_tokens: int  # of a prefill
    keys: int


class Work(NamedTuple):
    """Each item is a tile and a range of blocks of keys. One program takes it for one KV head."""

    seq: Int[Array, " items"]
    start: Int[Array, " items"]  # the tile's first token
    end: Int[Array, " items"]
    # The least and the greatest position that any of the tile's tokens sees.
    first_key: Int[Array, " items"]
    last_key: Int[Array, " items"]
    first_block: Int[Array, " items"]
    end_block: Int[Array, " items"]  # an item that is padding has no blocks
    # Within that range, the blocks of which every token sees every key. Only the others need a mask.
    unmasked_start: Int[Array, " items"]
    unmasked_end: Int[Array, " items"]


class GpuPlan(NamedTuple):
    tokens: RaggedIndex
    positions: Int[Array, " tokens"]
    first_visible: Int[Array, " tokens"]
    is_decode: Bool[Array, " tokens"]
    splits: Work
    split_starts: Int[Array, " seqs+1"]  # sequence `s` has the splits `split_starts[s]:split_starts[s + 1]`
    tiles: Work | None  # None in a step of one token
    tile_of_token: Int[Array, " tokens"] | None


def plan_step(batch: RaggedBatch, window: Int[Array, ""], sizes: BlockSizes) -> GpuPlan:
    tokens = batch.tokens
    first_visible = jnp.maximum(batch.positions - window + 1, 0)
    splits, split_starts = _split_decodes(batch, first_visible, sizes.keys)
    tiles = None
    tile_of_token = None
    if len(first_visible) > 1:
        tiles, tile_of_token = _tile_prefills(batch, first_visible, sizes)
    is_decode = batch.counts[tokens.seq] == 1
    return GpuPlan(tokens, batch.positions, first_visible, is_decode, splits, split_starts, tiles, tile_of_token)


def _split_decodes(
    batch: RaggedBatch, first_visible: Int[Array, " tokens"], block_keys: int
) -> tuple[Work, Int[Array, " seqs+1"]]:
    """All splits have one size, which follows from the decodes' lengths alone, and not from the bucket."""
    token = batch.query_starts[:-1]
    first_block = first_visible[token] // block_keys
    end_block = batch.last_visible[token] // block_keys + 1
    blocks = jnp.where(batch.counts == 1, end_block - first_block, 0)
    split_blocks = jnp.maximum(ceil_div(blocks.sum(), _SPLITS_PER_STEP), ceil_div(_MIN_SPLIT_KEYS, block_keys))
    counts = -(-blocks // split_blocks)

    max_splits = _SPLITS_PER_STEP + len(blocks) - 1  # a decode has at most one that is not full
    seq, offset, is_live = ragged_index(counts, max_splits)
    own_first = first_block[seq] + offset * split_blocks
    own_end = jnp.where(is_live, jnp.minimum(own_first + split_blocks, end_block[seq]), own_first)
    splits = _work(batch, first_visible, block_keys, seq, token[seq], token[seq] + 1, own_first, own_end)
    return splits, jnp.cumulative_sum(counts, include_initial=True)


def _tile_prefills(
    batch: RaggedBatch, first_visible: Int[Array, " tokens"], sizes: BlockSizes
) -> tuple[Work, Int[Array, " tokens"]]:
    tokens = len(first_visible)
    # A prefill has at least two tokens, and at most one tile that is not full.
    max_tiles = min(len(batch.kv_lens), tokens // 2) + tokens // sizes.tile_tokens
    counts = jnp.where(batch.counts > 1, ceil_div(batch.counts, sizes.tile_tokens), 0)
    # A sequence's last tiles have the most keys. They go first, so that the kernel does not end by waiting for them.
    seq, offset, is_live = (field[::-1] for field in ragged_index(counts, max_tiles))
    start = batch.query_starts[seq] + offset * sizes.tile_tokens
    end = jnp.minimum(start + sizes.tile_tokens, batch.query_starts[seq + 1])
    first_block = first_visible[start] // sizes.keys
    end_block = jnp.where(is_live, batch.last_visible[end - 1] // sizes.keys + 1, first_block)
    tiles = _work(batch, first_visible, sizes.keys, seq, start, end, first_block, end_block)

    tiles_before = (jnp.cumsum(counts) - counts)[batch.tokens.seq] + batch.tokens.offset // sizes.tile_tokens
    return tiles, max_tiles - 1 - tiles_before


def _work(
    batch: RaggedBatch,
    first_visible: Int[Array, " tokens"],
    block_keys: int,
    seq: Int[Array, " items"],
    start: Int[Array, " items"],
    end: Int[Array, " items"],
    first_block: Int[Array, " items"],
    end_block: Int[Array, " items"],
) -> Work:
    # Neither bound decreases along a sequence, so the tile's first and last tokens have the extremes.
    unmasked_start = jnp.clip(ceil_div(first_visible[end - 1], block_keys), first_block, end_block)
    unmasked_end = jnp.clip((batch.last_visible[start] + 1) // block_keys, unmasked_start, end_block)
    first_key = first_visible[start]
    last_key = batch.last_visible[end - 1]
    return Work(seq, start, end, first_key, last_key, first_block, end_block, unmasked_start, unmasked_end)
