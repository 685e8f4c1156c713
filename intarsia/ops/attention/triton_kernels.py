"""Implements the attention kernels in Triton. A query is one head of one token.

The sides of Triton's arrays are powers of two. So a head is held in strips of columns, each of which is such an array.
An ordinary head is one strip, and DeepSeek's latent of 576 is one of 512 and one of 64.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import LOWEST_SCORE, AttentionCall
from intarsia.ops.attention.gpu import LEAST_TOTAL, Attended, base_2_scores, from_cache
from intarsia.ops.attention.gpu_plan import GpuPlan, Work
from intarsia.ops.dtypes import precision_for
from intarsia.ops.gpu_chip import GpuChip
from intarsia.ops.triton import triton_call

_MIN_SIDE = 16  # Triton multiplies no matrix with a shorter side.
_MERGE_SPLITS = 16  # This many are merged at a time.
_MERGE_WARP_COLUMNS = 256  # One warp's registers hold this many columns of those splits.
_MIN_MERGE_WARPS = 2

_Softmax = tuple[Array, Array, Array]  # These are the softmax's peak, its total and its weighted sums so far.
_Strips = list[Float[Array, "n strip_columns"]]
_StripSoftmax = tuple[Array, Array, _Strips]


class Launch(NamedTuple):
    tile_tokens: int
    group_size: int  # A program takes this many heads of each token.
    tile_queries: int  # This includes the padding.
    block_keys: int
    warps: int
    stages: int
    chip: GpuChip
    interpret: bool


class _Inputs(NamedTuple):
    layer: Any
    page_table: Any
    first_visible: Any
    last_visible: Any
    q: Any
    cache: Any


def padded_side(size: int) -> int:
    """Rounds a size up to a side of Triton's arrays, a power of two. The padding is loaded and stored under a mask."""
    return max(pl.next_power_of_2(size), _MIN_SIDE)


def latent_strips(width: int) -> list[range]:
    """Returns the columns of one or two strips that cover a latent. The last may reach past its end."""
    whole = padded_side(width)
    first = whole // 2
    rest = padded_side(width - first)
    if first + rest >= whole:
        return [range(whole)]
    return [range(first), range(first, first + rest)]


def attend(
    call: AttentionCall,
    cache: Float[Array, "layers pages page_size 2 kv_heads head_dim"],
    first_visible: Int[Array, " tokens"],
    work: Work,
    launch: Launch,
    by_item: bool,
) -> Attended:
    """Returns the results by token. Splits share their tokens, so each has places of its own, in float32."""
    tokens, heads, head_dim = call.q.shape
    items = len(work.seq)
    length = items * launch.tile_tokens if by_item else tokens
    out = jax.ShapeDtypeStruct((length, heads, head_dim), jnp.float32 if by_item else call.q.dtype)
    scores_of = partial(base_2_scores, scale=call.scale, soft_cap=call.soft_cap)
    if call.is_latent:  # The halves lie end to end, so the kernel can see them as one part.
        cache = cache.reshape(*cache.shape[:3], 1, 1, head_dim)
    kernel = triton_call(
        partial(_attend, launch, scores_of, by_item),
        (out, jax.ShapeDtypeStruct((length, heads), jnp.float32)),
        grid=(items * heads // launch.group_size,),
        warps=launch.warps,
        stages=launch.stages,
        interpret=launch.interpret,
        name="ragged_paged_attention_" + ("decode" if by_item else "prefill"),
    )
    inputs = _Inputs(call.layer[None], call.batch.page_table, first_visible, call.batch.last_visible, call.q, cache)
    return Attended(*kernel(work, inputs))


def _attend(launch: Launch, scores_of: Any, by_item: bool, work: Work, refs: _Inputs, out: Any, log_total: Any) -> None:
    _, _, page_size, parts, _, head_dim = refs.cache.shape
    is_latent = parts == 1
    strips = latent_strips(head_dim) if is_latent else [range(padded_side(head_dim))]
    group_size = launch.group_size
    groups = refs.q.shape[1] // group_size
    dtype = refs.q.dtype
    # Neighbouring programs read neighbouring heads of the same pages.
    item = lax.div(pl.program_id(0), groups)
    group = lax.rem(pl.program_id(0), groups)
    kv_head = 0 if is_latent else group
    own = Work(*(field[item] for field in work))
    layer = refs.layer[0]

    @pl.when(own.first_block < own.end_block)
    def attend_item() -> None:
        query = jnp.arange(launch.tile_queries)
        token = own.start + lax.div(query, group_size)
        head = group * group_size + lax.rem(query, group_size)
        is_query = token < own.end
        columns = [strip.start + jnp.arange(len(strip))[None] for strip in strips]
        query_masks = [is_query[:, None] & (column < head_dim) for column in columns]
        queries = [
            pltriton.load(refs.q.at[token[:, None], head[:, None], column], mask=mask, other=0)
            for column, mask in zip(columns, query_masks, strict=True)
        ]
        first_visible = pltriton.load(refs.first_visible.at[token], mask=is_query, other=0)[:, None]
        last_visible = pltriton.load(refs.last_visible.at[token], mask=is_query, other=-1)[:, None]

        def load_block(positions: Int[Array, " keys"]) -> tuple[_Strips, _Strips]:
            """Returns the keys and the values. Latents are loaded once, and serve as both."""
            page = refs.page_table[own.seq, lax.div(positions, page_size)][:, None]
            slot = lax.rem(positions, page_size)[:, None]

            def load_strip(part: int, strip: range, column: Int[Array, "1 strip_columns"]) -> Array:
                padding: dict[str, Any] = {}
                if strip.stop > head_dim:
                    padding = {"mask": jnp.broadcast_to(column < head_dim, (len(positions), len(strip))), "other": 0}
                held = pltriton.load(refs.cache.at[layer, page, slot, part, kv_head, column], **padding)
                return from_cache(held, dtype, launch.chip)

            loaded = [list(map(partial(load_strip, part), strips, columns)) for part in range(parts)]
            return loaded[0], loaded[-1]

        def add_unmasked_block(block: Array, softmax: _StripSoftmax) -> _StripSoftmax:
            keys, values = load_block(block * launch.block_keys + jnp.arange(launch.block_keys))
            return _add_block(softmax, scores_of(_products(queries, keys)), values)

        unmasked_blocks = own.unmasked_end - own.unmasked_start

        def add_masked_block(index: Array, softmax: _StripSoftmax) -> _StripSoftmax:
            block = jnp.where(index < own.unmasked_start, index, index + unmasked_blocks)
            positions = block * launch.block_keys + jnp.arange(launch.block_keys)
            # A slot that no query sees may hold NaN, or have no page. The nearest one that is seen stands in for it.
            keys, values = load_block(jnp.clip(positions, own.first_key, own.last_key))
            is_visible = (positions[None] >= first_visible) & (positions[None] <= last_visible)
            return _add_block(softmax, jnp.where(is_visible, scores_of(_products(queries, keys)), -jnp.inf), values)

        zeros = jnp.zeros(launch.tile_queries, jnp.float32)
        softmax = zeros + LOWEST_SCORE, zeros, [jnp.zeros(strip.shape, jnp.float32) for strip in queries]
        softmax = lax.fori_loop(own.unmasked_start, own.unmasked_end, add_unmasked_block, softmax)
        peak, total, sums = lax.fori_loop(own.first_block, own.end_block - unmasked_blocks, add_masked_block, softmax)

        # Padding counts on from the tile's tokens, so that no two queries have the same place.
        place = token - own.start + item * launch.tile_tokens if by_item else token
        for strip_sums, column, mask in zip(sums, columns, query_masks, strict=True):
            result = (strip_sums / jnp.maximum(total, LEAST_TOTAL)[:, None]).astype(out.dtype)
            pltriton.store(out.at[place[:, None], head[:, None], column], result, mask=mask)
        pltriton.store(log_total.at[place, head], peak + jnp.log2(total), mask=is_query)


def _products(queries: _Strips, keys: _Strips) -> Float[Array, "queries keys"]:
    first, *others = (_matmul(query_strip, key_strip.T) for query_strip, key_strip in zip(queries, keys, strict=True))
    return sum(others, first)


def _add_block(softmax: _StripSoftmax, scores: Float[Array, "queries keys"], values: _Strips) -> _StripSoftmax:
    peak, total, sums = softmax
    new_peak = jnp.maximum(peak, scores.max(1))
    weights = jnp.exp2(scores - new_peak[:, None])
    rescale = jnp.exp2(peak - new_peak)
    sums = [
        strip_sums * rescale[:, None] + _matmul(weights.astype(strip.dtype), strip)
        for strip_sums, strip in zip(sums, values, strict=True)
    ]
    return new_peak, total * rescale + weights.sum(1), sums


def _matmul(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision=precision_for(a.dtype), preferred_element_type=jnp.float32)


def merge(splits: Attended, plan: GpuPlan, tile_tokens: int, dtype: np.dtype, interpret: bool) -> Attended:
    """Adds up each tile's splits, weighted by their totals. One program takes one head of one tile.

    Each tile has `tile_tokens` places in the results.
    """
    _, heads, head_dim = splits.out.shape
    tiles = len(plan.split_starts) - 1
    shape = tiles * tile_tokens, heads
    kernel = triton_call(
        partial(_merge, tile_tokens),
        (jax.ShapeDtypeStruct((*shape, head_dim), dtype), jax.ShapeDtypeStruct(shape, jnp.float32)),
        grid=(tiles, heads),
        warps=max(padded_side(head_dim) // _MERGE_WARP_COLUMNS, _MIN_MERGE_WARPS),
        stages=1,
        interpret=interpret,
        name="merge_splits",
    )
    return Attended(*kernel(plan.split_starts, plan.splits.end - plan.splits.start, splits))


def _merge(tile_tokens: int, split_starts: Any, token_counts: Any, splits: Any, out: Any, log_total: Any) -> None:
    tile = pl.program_id(0)
    head = pl.program_id(1)
    start = split_starts[tile]
    end = split_starts[tile + 1]
    head_dim = out.shape[2]
    column = jnp.arange(padded_side(head_dim))

    def add_splits(offset: Array | int, turn: Array, softmax: _Softmax) -> _Softmax:
        peak, total, sums = softmax
        split = start + turn * _MERGE_SPLITS + jnp.arange(_MERGE_SPLITS)
        place = split * tile_tokens + offset
        log_totals = pltriton.load(splits.log_total.at[place, head], mask=split < end, other=-jnp.inf)
        mask = (split[:, None] < end) & (column[None] < head_dim)
        outs = pltriton.load(splits.out.at[place[:, None], head, column[None]], mask=mask, other=0)
        new_peak = jnp.maximum(peak, log_totals.max())
        weights = jnp.exp2(log_totals - new_peak)
        rescale = jnp.exp2(peak - new_peak)
        return new_peak, total * rescale + weights.sum(), sums * rescale + (weights[:, None] * outs).sum(0)

    def merge_token(offset: Array | int) -> None:
        turns = lax.div(end - start + _MERGE_SPLITS - 1, _MERGE_SPLITS)
        softmax = jnp.float32(LOWEST_SCORE), jnp.float32(0), jnp.zeros(len(column), jnp.float32)
        peak, total, sums = lax.fori_loop(0, turns, partial(add_splits, offset), softmax)
        place = tile * tile_tokens + offset
        pltriton.store(out.at[place, head, column], (sums / total).astype(out.dtype), mask=column < head_dim)
        log_total[place, head] = peak + jnp.log2(total)

    @pl.when(start < end)
    def _() -> None:
        tokens = token_counts[start]
        merge_token(0)  # This is outside the loop, so that a decode's loads need not wait for its count.
        lax.fori_loop(1, tokens, lambda offset, _: merge_token(offset), None)
