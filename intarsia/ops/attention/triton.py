"""The GPU kernel, on Pallas's Triton back end: one source for A100 to B200.

jax 0.12.2 removed that back end, so jax is capped below that version. This is the only file that uses it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import LOWEST_SCORE, AttentionCall, scaled
from intarsia.ops.dtypes import precision_for

_LEAST = 16  # the smallest side of a matrix product


class Tiles(NamedTuple):
    """Tokens `start:end` of a sequence. A tile with none does no work."""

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
    """AttentionCall over each split's share of the keys, and the log of its softmax total. Undefined outside tiles."""
    q, kv_heads = call.q, call.k.shape[1]
    rows = max(pl.next_power_of_2(tile_tokens * q.shape[1] // kv_heads), _LEAST)
    results = (
        jax.ShapeDtypeStruct((splits, *q.shape), q.dtype if splits == 1 else jnp.float32),
        jax.ShapeDtypeStruct((splits, *q.shape[:2]), jnp.float32),
    )
    return pl.pallas_call(
        partial(_kernel, partial(_attend_tile, call.scale, call.soft_cap, rows, block_keys)),
        results,
        grid=(len(tiles.seq), kv_heads, splits),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="ragged_paged_attention",
    )(tiles, call.layer[None], call.batch.page_table, call.first_visible, call.batch.last_visible, q, cache)


def _kernel(attend_tile: Any, tiles: Tiles, *refs: Any) -> None:
    tile, head, split = map(pl.program_id, range(3))
    seq, start, end = (field[tile] for field in tiles)
    pl.when(start < end)(lambda: attend_tile(seq, start, end, head, split, *refs))


def _attend_tile(scale: float, soft_cap: float | None, rows: int, block_keys: int, *arguments: Any) -> None:
    seq, start, end, kv_head, split, layer_ref, table, first_visible, last_visible, q, cache, out, log_total = arguments
    (_, _, page_size, _, kv_heads, head_dim), splits, layer = cache.shape, out.shape[0], layer_ref[0]
    group, row = q.shape[1] // kv_heads, jnp.arange(rows)
    token, head = start + lax.div(row, group), kv_head * group + lax.rem(row, group)
    is_row = token < end
    # Sides are powers of two, so other head sizes are loaded under a mask.
    column = jnp.arange(max(pl.next_power_of_2(head_dim), _LEAST))[None]
    is_entry = is_row[:, None] & (column < head_dim)

    queries = pltriton.load(q.at[token[:, None], head[:, None], column], mask=is_entry, other=0)
    first = pltriton.load(first_visible.at[token], mask=is_row, other=0)[:, None]
    last = pltriton.load(last_visible.at[token], mask=is_row, other=-1)[:, None]
    # Both ends of what a token sees only grow along a sequence.
    first_key, last_key = first_visible[start], last_visible[end - 1]

    def product(a: Array, b: Array) -> Array:
        return jnp.dot(a, b, precision=precision_for(a.dtype), preferred_element_type=jnp.float32)

    def add_round(round_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, sums = carry
        at = round_ * block_keys + jnp.arange(block_keys)
        is_key = (at >= first_key) & (at <= last_key)
        page = pltriton.load(table.at[seq, lax.div(at, page_size)], mask=is_key, other=0)[:, None]
        slot, mask = lax.rem(at, page_size)[:, None], is_key[:, None] & (column < head_dim)
        keys, values = (
            pltriton.load(cache.at[layer, page, slot, part, kv_head, column], mask=mask, other=0).astype(q.dtype)
            for part in range(2)
        )
        scores = scaled(product(queries, keys.T), scale, soft_cap)
        scores = jnp.where((at[None] >= first) & (at[None] <= last), scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, shrink = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        sums = sums * shrink[:, None] + product(weights.astype(q.dtype), values)
        return new_peak, total * shrink + weights.sum(1), sums

    first_round, end_round = lax.div(first_key, block_keys), lax.div(last_key, block_keys) + 1
    share = lax.div(end_round - first_round + splits - 1, splits)
    begin = first_round + split * share
    zeros = jnp.zeros(rows, jnp.float32)
    state = zeros + LOWEST_SCORE, zeros, jnp.zeros(queries.shape, jnp.float32)
    peak, total, sums = lax.fori_loop(begin, jnp.minimum(begin + share, end_round), add_round, state)

    result = sums / jnp.where(total == 0, 1, total)[:, None]  # a split may have no keys
    pltriton.store(out.at[split, token[:, None], head[:, None], column], result.astype(out.dtype), mask=is_entry)
    pltriton.store(log_total.at[split, token, head], peak + jnp.log(total), mask=is_row)
