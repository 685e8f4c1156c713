"""The TPU kernel: an online softmax over pages that stream from HBM through two buffers.

A row is one query head of one token. The grid walks the live items of a `Work` list; while one round of keys is
being used, the next is on its way, even if it belongs to the next item.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int

from intarsia.ops.attention.contract import LOWEST_SCORE, AttentionCall, scaled
from intarsia.ops.dtypes import precision_for

_VECTOR_MEMORY_BYTES = 48 * 2**20  # the smallest of the chips served, TPU7x, has 64 MiB


class Work(NamedTuple):
    """Prefetched into scalar memory. An item is one sequence's rows within one block of rows."""

    length: Int[Array, " 1"]
    block: Int[Array, " items"]
    seq: Int[Array, " items"]
    first_row: Int[Array, " items"]
    end_row: Int[Array, " items"]
    first_key: Int[Array, " items"]
    last_key: Int[Array, " items"]
    buffer: Int[Array, " items"]  # where its first round of keys arrives


def attend(
    work: Work,
    call: AttentionCall,
    q: Float[Array, "kv_heads rows lanes"],
    visible: Int[Array, "rows 2"],
    cache: Float[Array, "layers pages kv_heads page_size width"],
    block_rows: int,
    block_keys: int,
    interpret: Any,
) -> Float[Array, "kv_heads rows lanes"]:
    """Rows that no item owns come back undefined."""
    (kv_heads, _, lanes), table = q.shape, call.batch.page_table[:, None]
    rows = pl.BlockSpec((kv_heads, block_rows, lanes), lambda i, work, _: (0, work.block[i], 0))

    def table_row(ahead: int) -> pl.BlockSpec:
        # A row at a time, since the whole table outgrows scalar memory at long contexts.
        shape = (None, 1, table.shape[2])
        return pl.BlockSpec(shape, lambda i, work, _: (work.seq[i + ahead], 0, 0), memory_space=pltpu.SMEM)

    inputs = [table_row(0), table_row(1), rows, pl.BlockSpec((block_rows, 2), lambda i, work, _: (work.block[i], 0))]
    scratch = [
        pltpu.VMEM((2, kv_heads, block_keys, cache.shape[4]), cache.dtype),
        pltpu.SemaphoreType.DMA((2,)),
        *(pltpu.VMEM((kv_heads, block_rows, size), jnp.float32) for size in (1, 1, lanes)),
    ]
    few_rows = math.lcm(16, call.q.shape[1] // kv_heads)  # aligned, and whole tokens
    return pl.pallas_call(
        partial(_kernel, call.scale, call.soft_cap, few_rows),
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            2, (work.length[0],), [*inputs, pl.BlockSpec(memory_space=pl.ANY)], rows, scratch
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",), vmem_limit_bytes=_VECTOR_MEMORY_BYTES),
        interpret=interpret,
        name="ragged_paged_attention",
    )(work, call.layer[None], table, table, q, visible, cache)


def _kernel(scale: float, soft_cap: float | None, few_rows: int, work: Work, layer: Any, *refs: Any) -> None:
    table, next_table, q, visible, cache, out, buffers, arrived, peak, total, sums = refs
    (kv_heads, block_rows, lanes), block_keys, page_size = q.shape, buffers.shape[2], cache.shape[3]
    block_pages, item = block_keys // page_size, pl.program_id(0)
    first_key, last_key = work.first_key[item], work.last_key[item]
    first_round, last_round = lax.div(first_key, block_keys), lax.div(last_key, block_keys)

    def each_copy(act: Callable[[Any], None], item: Array, table: Any, round_: Array, buffer: Array) -> None:
        """Only the pages of the round that the item can see."""
        start = jnp.maximum(round_ * block_pages, lax.div(work.first_key[item], page_size))
        end = jnp.minimum((round_ + 1) * block_pages, lax.div(work.last_key[item], page_size) + 1)

        @pl.loop(start, end)
        def _(page: Array) -> None:
            slots = pl.ds(pl.multiple_of((page - round_ * block_pages) * page_size, page_size), page_size)
            source = cache.at[layer[0], table[0, page]]
            act(pltpu.make_async_copy(source, buffers.at[buffer, :, slots], arrived.at[buffer]))

    fetch, await_ = partial(each_copy, lambda copy: copy.start()), partial(each_copy, lambda copy: copy.wait())

    def product(a: Array, b: Array, axis: int) -> Array:
        dimensions = ((1,), (axis,)), ((), ())
        return lax.dot_general(a, b, dimensions, precision_for(a.dtype), preferred_element_type=jnp.float32)

    def add_round(rows: Any, round_: Array, buffer: Array) -> None:
        bounds = visible[rows]
        at = round_ * block_keys + lax.broadcasted_iota(jnp.int32, (rows.size, block_keys), 1)
        is_visible = (at >= bounds[:, :1]) & (at <= bounds[:, 1:])
        key = round_ * block_keys + lax.broadcasted_iota(jnp.int32, (block_keys, lanes), 0)
        is_fetched = (key >= first_key) & (key <= last_key)

        @pl.loop(0, kv_heads)
        def _(head: Array) -> None:
            entries = buffers[buffer, head]
            values = jnp.where(is_fetched, entries[:, -lanes:].astype(jnp.float32), 0).astype(q.dtype)
            scores = scaled(product(q[head, rows], entries[:, :lanes].astype(q.dtype), 1), scale, soft_cap)
            scores = jnp.where(is_visible, scores, -jnp.inf)
            new_peak = jnp.maximum(peak[head, rows], scores.max(1, keepdims=True))
            weights, shrink = jnp.exp(scores - new_peak), jnp.exp(peak[head, rows] - new_peak)
            peak[head, rows] = new_peak
            total[head, rows] = total[head, rows] * shrink + weights.sum(1, keepdims=True)
            sums[head, rows] = sums[head, rows] * shrink + product(weights.astype(q.dtype), values, 0)

    def attend_rows(start: Any, size: int) -> None:
        rows = pl.ds(start, size)
        for state, value in ((peak, LOWEST_SCORE), (total, 0), (sums, 0)):
            state[:, rows] = jnp.full((kv_heads, size, state.shape[2]), value, jnp.float32)

        @pl.loop(first_round, last_round + 1)
        def _(round_: Array) -> None:
            buffer = (work.buffer[item] + round_ - first_round) & 1
            pl.when(round_ < last_round)(lambda: fetch(item, table, round_ + 1, 1 - buffer))
            pl.when((round_ == last_round) & (item + 1 < work.length[0]))(
                lambda: fetch(item + 1, next_table, lax.div(work.first_key[item + 1], block_keys), 1 - buffer)
            )
            await_(item, table, round_, buffer)
            add_round(rows, round_, buffer)

        row = start + lax.broadcasted_iota(jnp.int32, (size, lanes), 0)
        is_own = (row >= work.first_row[item]) & (row < work.end_row[item])

        @pl.loop(0, kv_heads)
        def _(head: Array) -> None:
            others = out[head, rows].astype(jnp.float32)
            out[head, rows] = jnp.where(is_own, sums[head, rows] / total[head, rows], others).astype(out.dtype)

    pl.when(item == 0)(lambda: fetch(item, table, first_round, work.buffer[item]))
    # A decode computes only the few rows around its own, and not the whole block.
    start = pl.multiple_of(lax.div(work.first_row[item], few_rows) * few_rows, few_rows)
    if few_rows == block_rows:
        attend_rows(0, block_rows)
    else:
        is_few = work.end_row[item] <= start + few_rows
        lax.cond(is_few, lambda: attend_rows(start, few_rows), lambda: attend_rows(0, block_rows))
