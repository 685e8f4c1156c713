"""Implements the TPU kernel, an online softmax over pages that stream from HBM through two buffers.

A query is one head of one token. The grid walks the live items of a `Work` list. While one block of keys is in use,
the next is being fetched, even if it belongs to the next item.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import LOWEST_SCORE, AttentionCall, scale_scores
from intarsia.ops.dtypes import precision_for
from intarsia.ops.integers import round_up
from intarsia.ops.tpu_layout import VECTOR_MEMORY_BYTES

_QUERY_ALIGNMENT = 16
_SHORT_CHUNKS_PER_BLOCK = 4


class Work(NamedTuple):
    """A list that is prefetched into scalar memory. An item is one sequence's queries within one block of queries."""

    length: Int[Array, " 1"]  # This is the number of live items.
    block: Int[Array, " items"]
    seq: Int[Array, " items"]
    first_query: Int[Array, " items"]  # This is counted from the start of the block.
    end_query: Int[Array, " items"]
    first_key: Int[Array, " items"]
    last_key: Int[Array, " items"]
    first_buffer: Int[Array, " items"]  # This buffer receives the item's first block of keys.


def aligned_queries(group_size: int) -> int:
    """Returns the shortest aligned run of queries that holds whole tokens. A block is a multiple of it."""
    return math.lcm(_QUERY_ALIGNMENT, group_size)


def attend(
    work: Work,
    call: AttentionCall,
    q: Float[Array, "kv_heads queries lanes"],
    visible: Int[Array, "queries 2"],
    sinks: Float[Array, "kv_heads block_queries 1"] | None,
    cache: Float[Array, "layers pages kv_heads page_size width"],
    block_queries: int,
    block_keys: int,
    interpret: Any,
) -> Float[Array, "kv_heads queries lanes"]:
    """Runs the kernel.

    `visible` has each query's first and last key. The output is undefined for queries that are in no item.
    """
    kv_heads, _, lanes = q.shape
    page_table = call.batch.page_table[:, None]

    def page_table_spec(items_ahead: int) -> pl.BlockSpec:
        # The table comes one sequence at a time, since all of it outgrows scalar memory at long contexts.
        shape = (None, 1, page_table.shape[2])
        return pl.BlockSpec(shape, lambda item, work, _: (work.seq[item + items_ahead], 0, 0), memory_space=pltpu.SMEM)

    query_spec = pl.BlockSpec((kv_heads, block_queries, lanes), lambda item, work, _: (0, work.block[item], 0))
    visible_spec = pl.BlockSpec((block_queries, 2), lambda item, work, _: (work.block[item], 0))
    sinks_spec = None if sinks is None else pl.BlockSpec(sinks.shape, lambda *_: (0, 0, 0))
    cache_spec = pl.BlockSpec(memory_space=pl.ANY)
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=2,
        grid=(work.length[0],),
        in_specs=[page_table_spec(0), page_table_spec(1), query_spec, visible_spec, sinks_spec, cache_spec],
        out_specs=query_spec,
        scratch_shapes=[
            pltpu.VMEM((2, kv_heads, block_keys, cache.shape[4]), cache.dtype),  # `_Refs` calls this `buffers`.
            pltpu.SemaphoreType.DMA((2,)),  # This is `arrived`.
            pltpu.VMEM((kv_heads, block_queries, 1), jnp.float32),  # This is `peak`.
            pltpu.VMEM((kv_heads, block_queries, 1), jnp.float32),  # This is `total`.
            pltpu.VMEM((kv_heads, block_queries, lanes), jnp.float32),  # This is `sums`.
        ],
    )
    kernel = pl.pallas_call(
        partial(_kernel, call.scale, call.soft_cap, aligned_queries(call.group_size)),
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=grid_spec,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=VECTOR_MEMORY_BYTES),
        interpret=interpret,
        name="ragged_paged_attention",
    )
    return kernel(work, call.layer[None], page_table, page_table, q, visible, sinks, cache)


class _Refs(NamedTuple):
    """The kernel's arguments, in order: prefetched scalars, inputs, the output and scratch memory."""

    work: Work
    layer: Any
    page_table: Any  # This is for this item's sequence.
    next_page_table: Any  # This is for the next item's sequence.
    q: Any
    visible: Any
    sinks: Any  # This may be None.
    cache: Any
    out: Any
    buffers: Any  # These hold two blocks of keys and values.
    arrived: Any  # Each buffer has a DMA semaphore here.
    # These hold the online softmax of each query.
    peak: Any
    total: Any
    sums: Any

    @property
    def block_keys(self) -> int:
        return self.buffers.shape[2]


def _kernel(scale: float, soft_cap: float | None, decode_queries: int, *arguments: Any) -> None:
    refs = _Refs(*arguments)
    work = refs.work
    block_queries = refs.q.shape[1]
    index = pl.program_id(0)
    first_key = work.first_key[index]
    last_key = work.last_key[index]
    first_block = lax.div(first_key, refs.block_keys)
    last_block = lax.div(last_key, refs.block_keys)
    item = _Item(refs, scale, soft_cap, index, first_key, last_key, first_block, last_block)

    # Every other item's first block is fetched by the item before it.
    @pl.when(index == 0)
    def _() -> None:
        _start_fetch(refs, index, refs.page_table, first_block, work.first_buffer[index])

    # A decode or a short chunk computes only the shortest of these runs of queries that holds its own.
    sizes = {decode_queries, round_up(block_queries // _SHORT_CHUNKS_PER_BLOCK, decode_queries)}
    aligned_start = lax.div(work.first_query[index], decode_queries) * decode_queries

    def attend_in_one_of(sizes: list[int]) -> None:
        if not sizes:
            item.attend(0, block_queries)
            return
        size, *longer = sizes
        start = pl.multiple_of(jnp.minimum(aligned_start, block_queries - size), decode_queries)
        fits = work.end_query[index] <= start + size
        lax.cond(fits, lambda: item.attend(start, size), lambda: attend_in_one_of(longer))

    attend_in_one_of(sorted(sizes - {block_queries}))


@dataclass(frozen=True)
class _Item:
    """The item of work that one step of the grid computes."""

    refs: _Refs
    scale: float
    soft_cap: float | None
    index: Array
    first_key: Array
    last_key: Array
    first_block: Array  # These two count blocks of keys.
    last_block: Array

    def attend(self, start: Any, size: int) -> None:
        """Computes `size` queries of the block from `start` on. They must include all of the item's own."""
        refs = self.refs
        queries = pl.ds(start, size)
        kv_heads, _queries, lanes = refs.q.shape
        refs.peak[:, queries] = jnp.full((kv_heads, size, 1), LOWEST_SCORE, jnp.float32)
        refs.total[:, queries] = jnp.full((kv_heads, size, 1), 0, jnp.float32)
        refs.sums[:, queries] = jnp.full((kv_heads, size, lanes), 0, jnp.float32)

        @pl.loop(self.first_block, self.last_block + 1)
        def _(block: Array) -> None:
            buffer = (refs.work.first_buffer[self.index] + block - self.first_block) & 1
            self._fetch_ahead(block, buffer)
            _wait_for_fetch(refs, self.index, refs.page_table, block, buffer)
            self._add_block(queries, block, buffer)

        self._write_output(queries)

    def _fetch_ahead(self, block: Array, buffer: Array) -> None:
        """Starts to fill the other buffer: with this item's next block, or else with the next item's first."""
        refs = self.refs

        @pl.when(block < self.last_block)
        def _() -> None:
            _start_fetch(refs, self.index, refs.page_table, block + 1, 1 - buffer)

        @pl.when((block == self.last_block) & (self.index + 1 < refs.work.length[0]))
        def _() -> None:
            next_item = self.index + 1
            first_block = lax.div(refs.work.first_key[next_item], refs.block_keys)
            _start_fetch(refs, next_item, refs.next_page_table, first_block, 1 - buffer)

    def _add_block(self, queries: Any, block: Array, buffer: Array) -> None:
        """Runs one iteration of the online softmax, for every KV head."""
        refs = self.refs
        kv_heads, _queries, lanes = refs.q.shape
        dtype = refs.q.dtype
        block_keys = refs.block_keys
        bounds = refs.visible[queries]
        score_positions = block * block_keys + lax.broadcasted_iota(jnp.int32, (queries.size, block_keys), 1)
        is_visible = (score_positions >= bounds[:, :1]) & (score_positions <= bounds[:, 1:])
        # The rest of the buffer may hold NaN, which a weight of zero would not cancel.
        value_positions = block * block_keys + lax.broadcasted_iota(jnp.int32, (block_keys, lanes), 0)
        is_fetched = (value_positions >= self.first_key) & (value_positions <= self.last_key)

        @pl.loop(0, kv_heads)
        def _(head: Array) -> None:
            kv = refs.buffers[buffer, head]
            values = jnp.where(is_fetched, kv[:, -lanes:].astype(jnp.float32), 0).astype(dtype)
            products = _matmul(refs.q[head, queries], kv[:, :lanes].astype(dtype), b_axis=1)
            scores = scale_scores(products, self.scale, self.soft_cap)
            scores = jnp.where(is_visible, scores, -jnp.inf)

            new_peak = jnp.maximum(refs.peak[head, queries], scores.max(1, keepdims=True))
            weights = jnp.exp(scores - new_peak)
            rescale = jnp.exp(refs.peak[head, queries] - new_peak)
            refs.peak[head, queries] = new_peak
            refs.total[head, queries] = refs.total[head, queries] * rescale + weights.sum(1, keepdims=True)
            earlier_sums = refs.sums[head, queries] * rescale
            refs.sums[head, queries] = earlier_sums + _matmul(weights.astype(dtype), values, b_axis=0)

    def _write_output(self, queries: Any) -> None:
        """Writes the item's outputs. Other sequences share the block, so their outputs are left as they are."""
        refs = self.refs
        kv_heads, _queries, lanes = refs.q.shape
        query = queries.start + lax.broadcasted_iota(jnp.int32, (queries.size, lanes), 0)
        is_own = (query >= refs.work.first_query[self.index]) & (query < refs.work.end_query[self.index])

        @pl.loop(0, kv_heads)
        def _(head: Array) -> None:
            others = refs.out[head, queries].astype(jnp.float32)
            total = refs.total[head, queries]
            if refs.sinks is not None:
                total += jnp.exp(refs.sinks[head, queries] - refs.peak[head, queries])
            own = refs.sums[head, queries] / total
            refs.out[head, queries] = jnp.where(is_own, own, others).astype(refs.out.dtype)


def _for_each_page_copy(
    action: Callable[[Any], None], refs: _Refs, item: Array, page_table: Any, block: Array, buffer: Array
) -> None:
    """Calls `action` on the DMA of each page in a block of keys, apart from pages that the item cannot see."""
    page_size = refs.cache.shape[3]
    block_pages = refs.block_keys // page_size
    start = jnp.maximum(block * block_pages, lax.div(refs.work.first_key[item], page_size))
    end = jnp.minimum((block + 1) * block_pages, lax.div(refs.work.last_key[item], page_size) + 1)

    @pl.loop(start, end)
    def _(page: Array) -> None:
        first_slot = pl.multiple_of((page - block * block_pages) * page_size, page_size)
        source = refs.cache.at[refs.layer[0], page_table[0, page]]
        destination = refs.buffers.at[buffer, :, pl.ds(first_slot, page_size)]
        action(pltpu.make_async_copy(source, destination, refs.arrived.at[buffer]))


_start_fetch = partial(_for_each_page_copy, lambda copy: copy.start())
_wait_for_fetch = partial(_for_each_page_copy, lambda copy: copy.wait())


def _matmul(a: Array, b: Array, b_axis: int) -> Array:
    """Contracts the last axis of `a` with the given axis of `b`."""
    contracting_axes = ((1,), (b_axis,))
    batch_axes = ((), ())
    dimensions = (contracting_axes, batch_axes)
    return lax.dot_general(a, b, dimensions, precision_for(a.dtype), preferred_element_type=jnp.float32)
