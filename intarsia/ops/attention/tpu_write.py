"""Writes new keys and values into the TPU cache, in place.

Two 16-bit rows share each word, so a DMA cannot move a single token. Instead each tile of 16 slots that gains
tokens is read, merged and written back. No two sequences write to one page, so the tiles never overlap.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import RaggedBatch, pieces_of

TILE_ROWS = 16


def write(
    batch: RaggedBatch,
    layer: Int[Array, ""],
    new: Float[Array, "kv_heads tokens width"],
    cache: Float[Array, "layers pages kv_heads page_size width"],
    interpret: Any,
) -> Float[Array, "layers pages kv_heads page_size width"]:
    (kv_heads, tokens, width), page_size = new.shape, cache.shape[3]
    old_lens = batch.kv_lens - batch.counts
    tiles = jnp.where(batch.counts > 0, (batch.kv_lens - 1) // TILE_ROWS - old_lens // TILE_ROWS + 1, 0)
    seq, number, is_live = pieces_of(tiles, 2 * len(tiles) + tokens // TILE_ROWS)
    position = (old_lens[seq] // TILE_ROWS + number) * TILE_ROWS
    # By tile: its page and place there, the token that would go in its first slot, and the slots that are new.
    page, place = batch.page_table[seq, position // page_size], position % page_size // TILE_ROWS
    token = batch.query_starts[seq] + position - old_lens[seq]
    scalars = layer[None], page, place, token + TILE_ROWS, old_lens[seq] - position, batch.kv_lens[seq] - position

    def new_tile(offset: int) -> pl.BlockSpec:
        def index(i: Array, _layer: Any, _page: Any, _place: Any, shifted: Any, *_: Any) -> tuple[Any, ...]:
            return 0, jnp.clip(lax.div(shifted[i], TILE_ROWS) + offset, 0, tokens // TILE_ROWS - 1), 0

        return pl.BlockSpec((kv_heads, TILE_ROWS, width), index)

    cache_tile = pl.BlockSpec(
        (None, None, kv_heads, TILE_ROWS, width), lambda i, layer, page, place, *_: (layer[0], page[i], 0, place[i], 0)
    )
    return pl.pallas_call(
        _merge,
        jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            len(scalars), (is_live.sum(),), [new_tile(-1), new_tile(0), cache_tile], cache_tile
        ),
        input_output_aliases={len(scalars) + 2: 0},
        interpret=interpret,
        name="write_pages",
    )(*scalars, new, new, cache)


def _merge(*refs: Any) -> None:
    """A tile's tokens straddle two aligned tiles of the token axis, `before` and `after`."""
    *_, shifted, first, end, before, after, old, merged = refs
    tile = pl.program_id(0)
    turn = lax.rem(2 * TILE_ROWS - lax.rem(shifted[tile], TILE_ROWS), 2 * TILE_ROWS)
    slot = lax.broadcasted_iota(jnp.int32, old.shape[1:], 0)
    is_new = (slot >= first[tile]) & (slot < end[tile])
    for head in range(old.shape[0]):
        both = jnp.concatenate([before[head].astype(jnp.float32), after[head].astype(jnp.float32)])
        new = pltpu.roll(both, turn, 0)[:TILE_ROWS]
        merged[head] = jnp.where(is_new, new, old[head].astype(jnp.float32)).astype(merged.dtype)
