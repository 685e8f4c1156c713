"""Shares out a step's attention between a GPU's programs. The plan is made once, and every layer follows it.

A tile is some tokens of one sequence, times a group of query heads. A prefill is cut into wide tiles, each of which
takes all its keys. A decode is one narrow tile, and its keys are cut into splits.

A narrow tile is the smallest that a matmul takes, and often has room for several tokens. A short chunk at the end of a
long context, such as a token with its drafts, is cut into narrow tiles, and their keys are split as a decode's are.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from intarsia.ops.attention.contract import RaggedBatch, RaggedIndex, ragged_index
from intarsia.ops.integers import ceil_div

# The keys of all narrow tiles together are cut about this often. With 8 KV heads, each multiprocessor gets 4 programs.
_SPLITS_PER_STEP = 64
_MIN_SPLIT_KEYS = 128  # A shorter split spends more on starting than on reading.
_MAX_SHORT_TOKENS = 16  # A longer chunk is always a prefill.


class BlockSizes(NamedTuple):
    tile_tokens: int  # A prefill's tile has this many.
    narrow_tile_tokens: int
    keys: int


class _Tiles(NamedTuple):
    seq: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    end: Int[Array, " tiles"]  # A tile that is padding has no tokens.


class Work(NamedTuple):
    """A list of items, each of which is a tile and a range of blocks of keys.

    One program takes an item for one group of heads.
    """

    seq: Int[Array, " items"]
    start: Int[Array, " items"]  # This is the tile's first token.
    end: Int[Array, " items"]
    # These are the least and the greatest position that any of the tile's tokens sees.
    first_key: Int[Array, " items"]
    last_key: Int[Array, " items"]
    first_block: Int[Array, " items"]
    end_block: Int[Array, " items"]  # An item that is padding has no blocks.
    # Within that range, every token sees every key of these blocks. Only the others need a mask.
    unmasked_start: Int[Array, " items"]
    unmasked_end: Int[Array, " items"]


class GpuPlan(NamedTuple):
    tokens: RaggedIndex
    positions: Int[Array, " tokens"]
    first_visible: Int[Array, " tokens"]
    is_split: Bool[Array, " tokens"]  # This is True for a token in a narrow tile.
    splits: Work
    # Narrow tile `t` has the splits `split_starts[t]:split_starts[t + 1]`.
    split_starts: Int[Array, " narrow_tiles+1"]
    tiles: Work | None  # These are the wide tiles. A step of one token has None.
    # This counts among the narrow tiles if the token is split, and else among the wide ones.
    tile_of_token: Int[Array, " tokens"]


def plan_step(batch: RaggedBatch, window: Int[Array, ""], sizes: BlockSizes) -> GpuPlan:
    tokens = batch.tokens
    first_visible = batch.first_visible(window)
    is_split = _choose_split(batch, first_visible, sizes)
    splits, split_starts, tile_of_token = _split_keys(batch, first_visible, sizes, is_split)
    tiles = None
    if len(first_visible) > 1:
        tiles, wide_tile_of_token = _tile_prefills(batch, first_visible, sizes, is_prefill=~is_split)
        tile_of_token = jnp.where(is_split[tokens.seq], tile_of_token, wide_tile_of_token)
    return GpuPlan(
        tokens, batch.positions, first_visible, is_split[tokens.seq], splits, split_starts, tiles, tile_of_token
    )


def _choose_split(batch: RaggedBatch, first_visible: Int[Array, " tokens"], sizes: BlockSizes) -> Bool[Array, " seqs"]:
    """Chooses the decodes, and the short chunks whose keys would fill more than one split.

    Each narrow tile reads its keys anew. So where many chunks share the GPU evenly, they are better off in wide tiles.
    """
    first_block, end_block = _block_range(batch, first_visible, sizes, batch.query_starts[:-1], batch.query_starts[1:])
    blocks = end_block - first_block
    is_short = batch.counts <= _MAX_SHORT_TOKENS
    narrow_tiles = jnp.where(is_short, ceil_div(batch.counts, sizes.narrow_tile_tokens), 0)
    is_long = blocks > _blocks_per_split((narrow_tiles * blocks).sum(), sizes)
    return (batch.counts == 1) | (is_short & is_long)


def _split_keys(
    batch: RaggedBatch, first_visible: Int[Array, " tokens"], sizes: BlockSizes, is_split: Bool[Array, " seqs"]
) -> tuple[Work, Int[Array, " narrow_tiles+1"], Int[Array, " tokens"]]:
    """Returns the splits, where each narrow tile's splits start, and each token's narrow tile.

    All splits have one size, which follows from the lengths of the split sequences alone, and not from the bucket.
    """
    # A chunk is split only if it has more than one split's share of the step's keys, which bounds its tiles.
    max_tiles = min(len(first_visible), len(is_split) + _SPLITS_PER_STEP)
    tiles, tile_of_token = _cut_into_tiles(batch, is_split, sizes.narrow_tile_tokens, max_tiles)
    first_block, end_block = _block_range(batch, first_visible, sizes, tiles.start, tiles.end)
    blocks = end_block - first_block
    split_blocks = _blocks_per_split(blocks.sum(), sizes)
    counts = -(-blocks // split_blocks)

    max_splits = _SPLITS_PER_STEP + max_tiles - 1  # A tile has at most one split that is not full.
    tile, offset, is_live = ragged_index(counts, max_splits)
    own_first = first_block[tile] + offset * split_blocks
    own_end = jnp.where(is_live, jnp.minimum(own_first + split_blocks, end_block[tile]), own_first)
    splits = _work(batch, first_visible, sizes.keys, _Tiles(*(field[tile] for field in tiles)), own_first, own_end)
    return splits, jnp.cumulative_sum(counts, include_initial=True), tile_of_token


def _tile_prefills(
    batch: RaggedBatch, first_visible: Int[Array, " tokens"], sizes: BlockSizes, is_prefill: Bool[Array, " seqs"]
) -> tuple[Work, Int[Array, " tokens"]]:
    """Returns the wide tiles, and each token's."""
    tokens = len(first_visible)
    # A prefill has at least two tokens, and at most one tile that is not full.
    max_tiles = min(len(batch.kv_lens), tokens // 2) + tokens // sizes.tile_tokens
    tiles, tile_of_token = _cut_into_tiles(batch, is_prefill, sizes.tile_tokens, max_tiles)
    # A sequence's last tiles have the most keys. They go first, so that the kernel does not end by waiting for them.
    tiles = _Tiles(*(field[::-1] for field in tiles))
    first_block, end_block = _block_range(batch, first_visible, sizes, tiles.start, tiles.end)
    return _work(batch, first_visible, sizes.keys, tiles, first_block, end_block), max_tiles - 1 - tile_of_token


def _cut_into_tiles(
    batch: RaggedBatch, is_chosen: Bool[Array, " seqs"], tile_tokens: int, max_tiles: int
) -> tuple[_Tiles, Int[Array, " tokens"]]:
    """Returns the tiles of the chosen sequences, and the tile that each of their tokens is in."""
    counts = jnp.where(is_chosen, ceil_div(batch.counts, tile_tokens), 0)
    seq, offset, is_live = ragged_index(counts, max_tiles)
    start = batch.query_starts[seq] + offset * tile_tokens
    end = jnp.where(is_live, jnp.minimum(start + tile_tokens, batch.query_starts[seq + 1]), start)
    tile_of_token = (jnp.cumsum(counts) - counts)[batch.tokens.seq] + batch.tokens.offset // tile_tokens
    return _Tiles(seq, start, end), tile_of_token


def _block_range(
    batch: RaggedBatch,
    first_visible: Int[Array, " tokens"],
    sizes: BlockSizes,
    start: Int[Array, " n"],
    end: Int[Array, " n"],
) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
    """Returns the first block of keys that each range of tokens sees, and the block after its last."""
    first_block = first_visible[start] // sizes.keys
    return first_block, jnp.where(start < end, batch.last_visible[end - 1] // sizes.keys + 1, first_block)


def _blocks_per_split(all_blocks: Int[Array, ""], sizes: BlockSizes) -> Int[Array, ""]:
    return jnp.maximum(ceil_div(all_blocks, _SPLITS_PER_STEP), ceil_div(_MIN_SPLIT_KEYS, sizes.keys))


def _work(
    batch: RaggedBatch,
    first_visible: Int[Array, " tokens"],
    block_keys: int,
    tiles: _Tiles,
    first_block: Int[Array, " items"],
    end_block: Int[Array, " items"],
) -> Work:
    seq, start, end = tiles
    # Neither bound decreases along a sequence, so the tile's first and last tokens have the extremes.
    unmasked_start = jnp.clip(ceil_div(first_visible[end - 1], block_keys), first_block, end_block)
    unmasked_end = jnp.clip((batch.last_visible[start] + 1) // block_keys, unmasked_start, end_block)
    first_key = first_visible[start]
    last_key = batch.last_visible[end - 1]
    return Work(seq, start, end, first_key, last_key, first_block, end_block, unmasked_start, unmasked_end)
