"""The GPU kernel, on Pallas's Triton back end: one source for A100 to B200.

jax 0.12.2 removed that back end, so jax is capped below that version. In attention, only this file uses it.

A query is one head of one token. Each program attends for one tile, one KV head and one split of the keys.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import LOWEST_SCORE, AttentionCall, scale_scores
from intarsia.ops.dtypes import precision_for

_MIN_SIDE = 16  # Triton multiplies no matrix with a shorter side


class Tiles(NamedTuple):
    """Each tile is tokens `start:end` of one sequence. An empty tile does no work."""

    seq: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    end: Int[Array, " tiles"]


def attend(
    call: AttentionCall,
    cache: Float[Array, "layers pages page_size 2 kv_heads head_dim"],
    tiles: Tiles,
    tile_tokens: int,
    block_keys: int,
    splits: int,
    interpret: bool,
) -> tuple[Float[Array, "splits tokens heads head_dim"], Float[Array, "splits tokens heads"]]:
    """Attends over each split's share of the keys.

    Returns each split's output and the log of its softmax total. Both are undefined for tokens that are in no tile.
    """
    tokens, heads, _ = call.q.shape
    kv_heads = call.k.shape[1]
    tile_queries = _padded_side(tile_tokens * call.group_size)
    out_dtype = call.q.dtype if splits == 1 else jnp.float32
    results = (
        jax.ShapeDtypeStruct((splits, *call.q.shape), out_dtype),
        jax.ShapeDtypeStruct((splits, tokens, heads), jnp.float32),
    )
    kernel = pl.pallas_call(
        partial(_kernel, _Constants(call.scale, call.soft_cap, tile_queries, block_keys)),
        results,
        grid=(len(tiles.seq), kv_heads, splits),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="ragged_paged_attention",
    )
    batch = call.batch
    return kernel(tiles, call.layer[None], batch.page_table, call.first_visible, batch.last_visible, call.q, cache)


class _Constants(NamedTuple):
    """What the kernel is compiled for."""

    scale: float
    soft_cap: float | None
    tile_queries: int
    block_keys: int


class _Refs(NamedTuple):
    """The kernel's inputs after the tiles, and then its two outputs."""

    layer: Any
    page_table: Any
    first_visible: Any
    last_visible: Any
    q: Any
    cache: Any
    out: Any
    log_total: Any


def _padded_side(size: int) -> int:
    """Triton's arrays have sides that are powers of two. The padding is loaded and stored under a mask."""
    return max(pl.next_power_of_2(size), _MIN_SIDE)


def _matmul(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision=precision_for(a.dtype), preferred_element_type=jnp.float32)


def _kernel(constants: _Constants, tiles: Tiles, *refs: Any) -> None:
    tile = pl.program_id(0)
    kv_head = pl.program_id(1)
    split = pl.program_id(2)
    seq = tiles.seq[tile]
    start = tiles.start[tile]
    end = tiles.end[tile]

    @pl.when(start < end)
    def _() -> None:
        _attend_tile(constants, _Refs(*refs), seq, start, end, kv_head, split)


def _attend_tile(
    constants: _Constants, refs: _Refs, seq: Array, start: Array, end: Array, kv_head: Array, split: Array
) -> None:
    scale, soft_cap, tile_queries, block_keys = constants
    _, _, page_size, _, kv_heads, head_dim = refs.cache.shape
    splits = refs.out.shape[0]
    group_size = refs.q.shape[1] // kv_heads
    dtype = refs.q.dtype
    layer = refs.layer[0]

    query = jnp.arange(tile_queries)
    token = start + lax.div(query, group_size)
    head = kv_head * group_size + lax.rem(query, group_size)
    is_query = token < end
    column = jnp.arange(_padded_side(head_dim))[None]
    query_mask = is_query[:, None] & (column < head_dim)

    queries = pltriton.load(refs.q.at[token[:, None], head[:, None], column], mask=query_mask, other=0)
    first_visible = pltriton.load(refs.first_visible.at[token], mask=is_query, other=0)[:, None]
    last_visible = pltriton.load(refs.last_visible.at[token], mask=is_query, other=-1)[:, None]
    # Neither bound decreases along a sequence, so the tile's first and last tokens give its range of keys.
    first_key = refs.first_visible[start]
    last_key = refs.last_visible[end - 1]

    def load_block(positions: Int[Array, " keys"]) -> tuple[Array, Array]:
        is_key = (positions >= first_key) & (positions <= last_key)
        page = pltriton.load(refs.page_table.at[seq, lax.div(positions, page_size)], mask=is_key, other=0)[:, None]
        slot = lax.rem(positions, page_size)[:, None]
        mask = is_key[:, None] & (column < head_dim)
        keys = pltriton.load(refs.cache.at[layer, page, slot, 0, kv_head, column], mask=mask, other=0).astype(dtype)
        values = pltriton.load(refs.cache.at[layer, page, slot, 1, kv_head, column], mask=mask, other=0).astype(dtype)
        return keys, values

    def add_block(block: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, sums = carry
        positions = block * block_keys + jnp.arange(block_keys)
        keys, values = load_block(positions)
        scores = scale_scores(_matmul(queries, keys.T), scale, soft_cap)
        is_visible = (positions[None] >= first_visible) & (positions[None] <= last_visible)
        scores = jnp.where(is_visible, scores, -jnp.inf)

        new_peak = jnp.maximum(peak, scores.max(1))
        weights = jnp.exp(scores - new_peak[:, None])
        rescale = jnp.exp(peak - new_peak)
        sums = sums * rescale[:, None] + _matmul(weights.astype(dtype), values)
        total = total * rescale + weights.sum(1)
        return new_peak, total, sums

    first_block = lax.div(first_key, block_keys)
    end_block = lax.div(last_key, block_keys) + 1
    blocks_per_split = lax.div(end_block - first_block + splits - 1, splits)
    split_start = first_block + split * blocks_per_split
    split_end = jnp.minimum(split_start + blocks_per_split, end_block)

    total = jnp.zeros(tile_queries, jnp.float32)
    peak = total + LOWEST_SCORE
    sums = jnp.zeros(queries.shape, jnp.float32)
    peak, total, sums = lax.fori_loop(split_start, split_end, add_block, (peak, total, sums))

    result = sums / jnp.where(total == 0, 1, total)[:, None]  # a split may have no keys
    destination = refs.out.at[split, token[:, None], head[:, None], column]
    pltriton.store(destination, result.astype(refs.out.dtype), mask=query_mask)
    pltriton.store(refs.log_total.at[split, token, head], peak + jnp.log(total), mask=is_query)
