"""Implements the attention kernels in Mosaic GPU. A query is one head of one token."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import LOWEST_SCORE, AttentionCall
from intarsia.ops.attention.gpu import LEAST_TOTAL, base_2_scores, from_cache
from intarsia.ops.attention.gpu_plan import Work
from intarsia.ops.mosaic import Copy, Mosaic, along_rows, iota

HEAD_MULTIPLE = 64  # A head is copied in swizzled tiles of this width.
_STAGES = 2
_MERGE_SPLITS = 4  # This many are merged at a time, so that their loads overlap.

_Softmax = tuple[Array, Array, Array]  # These are the softmax's peak, its total and its weighted sums so far.


class Inputs(NamedTuple):
    layer: Int[Array, " 1"]
    page_table: Int[Array, "seqs max_pages"]
    first_visible: Int[Array, " queries"]
    last_visible: Int[Array, " queries"]
    q: Float[Array, "groups queries head_dim"]
    cache: Float[Array, "layers pages page_size 2*kv_heads*held_dim"]


class Tiled(NamedTuple):
    out: Float[Array, "items groups tile_queries head_dim"]
    log_total: Float[Array, "items groups tile_queries"]  # The logarithm is in base 2.


class _Scratch(NamedTuple):
    q: Any
    keys: Any  # The keys and the values have a block for each stage.
    values: Any  # This is None if the keys are latents, which serve as the values too.
    wide: Any  # With an FP8 cache, this holds one block of keys, and then of values, in the queries' type.
    weights: Any
    barriers: Any

    @property
    def parts(self) -> list[Any]:
        """Returns the buffers that the cache is copied into. The last holds the values."""
        return [self.keys] if self.values is None else [self.keys, self.values]


def attend(
    mosaic: Mosaic,
    call: AttentionCall,
    inputs: Inputs,
    work: Work,
    group_size: int,
    tile_queries: int,
    block_keys: int,
    is_decode: bool,
) -> Tiled:
    """Attends for each item of work, and returns the results by item. Decodes' splits come in float32, for `merge`."""
    groups, _, head_dim = inputs.q.shape
    dtype = inputs.q.dtype
    cache_dtype = inputs.cache.dtype
    parts = 1 if call.is_latent else 2
    stage_bytes = parts * block_keys * head_dim * cache_dtype.itemsize
    other_bytes = tile_queries * (head_dim + block_keys) * dtype.itemsize
    if dtype == jnp.float32:
        other_bytes += block_keys * head_dim * 2  # Float32 values reach the matmul by way of 16 bits.
    is_fp8 = cache_dtype.itemsize == 1
    if is_fp8:
        other_bytes += block_keys * head_dim * dtype.itemsize
    stages = mosaic.stages_that_fit(_STAGES, stage_bytes, other_bytes)
    copy_keys = math.gcd(inputs.cache.shape[2], block_keys)  # This is the most keys that always lie in one page.
    blocks = mosaic.shared((stages, block_keys, head_dim), cache_dtype, copy_keys)
    scratch = _Scratch(
        q=mosaic.shared((tile_queries, head_dim), dtype),
        keys=blocks,
        values=None if call.is_latent else blocks,
        wide=mosaic.shared((block_keys, head_dim), dtype) if is_fp8 else None,
        weights=mosaic.shared((tile_queries, block_keys), dtype),
        barriers=mosaic.barriers(stages, copies=parts * block_keys // copy_keys),
    )
    results = _tiled_specs(len(work.seq), groups, tile_queries, head_dim, jnp.float32 if is_decode else dtype)
    scores_of = partial(base_2_scores, scale=call.scale, soft_cap=call.soft_cap)

    def body(work: Any, refs: Any, out: Any, log_total: Any, *scratch: Any) -> None:
        item, group = _item_and_group(groups)
        own = Work(*(field[item] for field in work))

        @pl.when(own.first_block < own.end_block)
        def _() -> None:
            program = _Program(mosaic, refs, _Scratch(*scratch), own, group, group_size, copy_keys)
            _store(mosaic, out.at[item, group], log_total.at[item, group], program.attend(scores_of))

    name = "ragged_paged_attention_" + ("decode" if is_decode else "prefill")
    return Tiled(*mosaic.kernel(body, results, tuple(scratch), len(work.seq) * groups, name)(work, inputs))


class _Program(NamedTuple):
    """The references with which one program computes one item of work, for one group of heads."""

    mosaic: Mosaic
    refs: Any  # These are references to the `Inputs`.
    scratch: _Scratch
    own: Work
    group: Array
    group_size: int
    copy_keys: int

    def attend(self, scores_of: Any) -> _Softmax:
        mosaic, refs, scratch, own, *_ = self
        queries = pl.ds(own.start * self.group_size, scratch.q.shape[0])
        mosaic.store(scratch.q, mosaic.load(refs.q.at[self.group, queries]))
        mosaic.fence()
        visible = mosaic.load(refs.first_visible.at[queries]), mosaic.load(refs.last_visible.at[queries])

        def add_block(step: Array, stage: Array, softmax: _Softmax) -> _Softmax:
            block = own.first_block + step
            keys = self._as_operand(scratch.keys.at[stage])
            scores = scores_of(mosaic.matmul(scratch.q, keys, is_b_transposed=True))
            is_unmasked = (block >= own.unmasked_start) & (block < own.unmasked_end)
            scores = lax.cond(is_unmasked, lambda: scores, lambda: self._mask(block, stage, scores, *visible))

            peak, total, sums = softmax
            new_peak = jnp.maximum(peak, scores.max(1))
            weights = jnp.exp2(scores - along_rows(new_peak, scores.shape))
            rescale = jnp.exp2(peak - new_peak)
            # A matmul's result cannot be cast to the layout of an operand, so it goes through shared memory.
            mosaic.store(scratch.weights, weights)
            mosaic.fence()
            values = self._as_operand(scratch.parts[-1].at[stage])
            sums = sums * along_rows(rescale, sums.shape) + mosaic.matmul(scratch.weights, values)
            return new_peak, total * rescale + weights.sum(1), sums

        stages = scratch.keys.shape[0]
        steps = own.end_block - own.first_block
        copies_of = partial(self._copies, refs.layer[0])
        return mosaic.pipeline(scratch.barriers, stages, steps, copies_of, add_block, _empty(mosaic, scratch.q.shape))

    def _as_operand(self, block: Any) -> Any:
        wide = self.scratch.wide
        if wide is None:
            return block
        self.mosaic.store(wide, from_cache(self.mosaic.load(block), wide.dtype, self.mosaic.chip))
        self.mosaic.fence()
        return wide

    def _copies(self, layer: Array, step: Any, stage: Any) -> list[Copy]:
        _, refs, scratch, own, *_ = self
        page_size = refs.cache.shape[2]
        block_keys = scratch.keys.shape[1]
        copies = []
        for offset in range(0, block_keys, self.copy_keys):
            position = (own.first_block + step) * block_keys + offset
            # A position that no query sees may have no page. Another page stands in, so that the count is fixed.
            page = refs.page_table[own.seq, lax.div(jnp.clip(position, own.first_key, own.last_key), page_size)]
            slots = pl.ds(pl.multiple_of(lax.rem(position, page_size), self.copy_keys), self.copy_keys)
            for part, buffer in enumerate(scratch.parts):
                destination = buffer.at[stage, pl.ds(offset, self.copy_keys)]
                copies.append((refs.cache.at[layer, page, slots, self._columns(part)], destination))
        return copies

    def _columns(self, part: int) -> Any:
        """Returns the cache's columns that hold this group's keys, in part 0, or its values, in part 1."""
        groups, _, head_dim = self.refs.q.shape
        if self.scratch.values is None:
            return pl.ds(0, head_dim)
        # The values are found from the end, since a lone KV head's may share their first tile with its keys.
        values_start = self.refs.cache.shape[3] - groups * head_dim
        start = part * values_start + self.group * head_dim
        return pl.ds(pl.multiple_of(start, math.gcd(values_start, head_dim)), head_dim)

    def _mask(self, block: Array, stage: Array, scores: Array, first_visible: Array, last_visible: Array) -> Array:
        """Masks a block's scores, and clears the values that no query sees.

        Those may be NaN, which a weight of zero would not cancel.
        """
        values = self.scratch.parts[-1].at[stage]
        start = block * values.shape[0]

        @pl.when((start < self.own.first_key) | (start + values.shape[0] - 1 > self.own.last_key))
        def _() -> None:
            position = start + iota(values.shape, 0)
            is_seen = (position >= self.own.first_key) & (position <= self.own.last_key)
            loaded = self.mosaic.load(values)
            if loaded.dtype.itemsize == 1:  # Mosaic selects in no 8-bit type.
                loaded = loaded.astype(jnp.int32)
            self.mosaic.store(values, jnp.where(is_seen, loaded, jnp.zeros((), loaded.dtype)))

        position = start + iota(scores.shape, 1)
        is_after_first = position >= along_rows(first_visible, scores.shape)
        is_before_last = position <= along_rows(last_visible, scores.shape)
        return jnp.where(is_after_first & is_before_last, scores, -jnp.inf)


def merge(mosaic: Mosaic, splits: Tiled, split_starts: Int[Array, " tiles+1"], dtype: np.dtype) -> Tiled:
    """Adds up each tile's splits, weighted by their totals. One program takes one group of heads of one tile."""
    _, groups, tile_queries, head_dim = splits.out.shape
    tiles = len(split_starts) - 1

    def body(split_starts: Any, splits: Any, out: Any, log_total: Any) -> None:
        tile, group = _item_and_group(groups)
        start = split_starts[tile]
        end = split_starts[tile + 1]

        def add_split(split: Array, softmax: _Softmax) -> _Softmax:
            peak, total, sums = softmax
            own_log_total = mosaic.load(splits.log_total.at[split, group])
            new_peak = jnp.maximum(peak, own_log_total)
            weight = jnp.exp2(own_log_total - new_peak)
            rescale = jnp.exp2(peak - new_peak)
            weighted = along_rows(weight, sums.shape) * mosaic.load(splits.out.at[split, group])
            return new_peak, total * rescale + weight, sums * along_rows(rescale, sums.shape) + weighted

        def add_several(turn: Array, softmax: _Softmax) -> _Softmax:
            for offset in range(_MERGE_SPLITS):
                softmax = add_split(start + turn * _MERGE_SPLITS + offset, softmax)
            return softmax

        @pl.when(start < end)
        def _() -> None:
            turns = lax.div(end - start, _MERGE_SPLITS)
            softmax = lax.fori_loop(0, turns, add_several, _empty(mosaic, (tile_queries, head_dim)))
            softmax = lax.fori_loop(start + turns * _MERGE_SPLITS, end, add_split, softmax)
            _store(mosaic, out.at[tile, group], log_total.at[tile, group], softmax)

    results = _tiled_specs(tiles, groups, tile_queries, head_dim, dtype)
    return Tiled(*mosaic.kernel(body, results, (), tiles * groups, "merge_splits")(split_starts, splits))


def _tiled_specs(items: int, groups: int, tile_queries: int, head_dim: int, dtype: Any) -> tuple[Any, Any]:
    shape = items, groups, tile_queries
    return jax.ShapeDtypeStruct((*shape, head_dim), dtype), jax.ShapeDtypeStruct(shape, jnp.float32)


def _item_and_group(groups: int) -> tuple[Array, Array]:
    """Returns this program's item and group. Neighbouring programs read neighbouring heads of the same pages."""
    program = lax.axis_index("program")
    return lax.div(program, groups), lax.rem(program, groups)


def _empty(mosaic: Mosaic, shape: tuple[int, int]) -> _Softmax:
    return mosaic.full(shape[:1], LOWEST_SCORE), mosaic.full(shape[:1], 0), mosaic.full(shape, 0)


def _store(mosaic: Mosaic, out: Any, log_total: Any, softmax: _Softmax) -> None:
    peak, total, sums = softmax
    mosaic.store(out, sums / along_rows(jnp.maximum(total, LEAST_TOTAL), sums.shape))
    mosaic.store(log_total, peak + jnp.log2(total))
