"""The grouped matmul in Mosaic GPU. Each program multiplies one tile of pairs by one block of outputs.

Mosaic has no masked loads or stores. So a tile also reads its neighbours' pairs, whose results nobody uses, and
writes to a place of its own, from which XLA gathers.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from intarsia.ops.attention.contract import ceil_div, ragged_index
from intarsia.ops.experts import mosaic_scaled
from intarsia.ops.experts.contract import ExpertKernel, Tiles
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.matmul.formats import BitsMatrix
from intarsia.ops.matmul.linear import Matrix
from intarsia.ops.matmul.scaled import ScaledMatrix
from intarsia.ops.mosaic import TILE_ROWS, WARPGROUP_ROWS, Copy, Mosaic, padded_rows

_MIN_BLOCK = 32  # of inputs and of outputs
_MAX_BLOCK_OUTPUTS = 64
_MAX_BLOCK_INPUTS = 128
_STAGES = 3


@dataclass(frozen=True)
class MosaicExperts(ExpertKernel):
    mosaic: Mosaic

    name = "pallas-mosaic"

    def multiply(self, x: Array, stack: Matrix, first: Array, group_sizes: Array) -> Array:
        if isinstance(stack, BitsMatrix):  # only when interpreted
            stack = stack.bits.view(stack.dtype)
        assert isinstance(stack, Array | ScaledMatrix)
        sides = mosaic_scaled.sides_of(stack) if isinstance(stack, ScaledMatrix) else stack.shape[1:]
        if any(size % _MIN_BLOCK for size in sides):
            return XlaExperts().multiply(x, stack, first, group_sizes)
        pairs = len(x)
        experts = len(group_sizes)
        if experts == 1:
            return self._multiply_dense(x, stack, first)
        tile_size = min(padded_rows(ceil_div(pairs, experts) + TILE_ROWS - 1), WARPGROUP_ROWS)

        # A group's first tile begins a little early, where a copy may begin.
        group_starts = jnp.cumsum(group_sizes) - group_sizes
        leads = group_starts % TILE_ROWS
        tile_counts = jnp.where(group_sizes > 0, ceil_div(leads + group_sizes, tile_size), 0)
        max_tiles = min(experts + (pairs + experts * TILE_ROWS) // tile_size, pairs)
        expert, offset, is_live = ragged_index(tile_counts, max_tiles)
        start = (group_starts - leads)[expert] + offset * tile_size
        tiles = Tiles(first + expert, start, end=jnp.where(is_live, start + tile_size, 0))
        x = jnp.pad(x, [(0, tile_size + -pairs % TILE_ROWS), (0, 0)])
        by_tile = self._multiply_tiles(tiles, tile_size, x, stack)

        expert, offset, _ = ragged_index(group_sizes, pairs)
        tile, row = jnp.divmod(leads[expert] + offset, tile_size)
        first_tiles = jnp.cumsum(tile_counts) - tile_counts
        return by_tile[first_tiles[expert] + tile, row]

    def _multiply_dense(self, x: Array, stack: Array | ScaledMatrix, matrix: Array) -> Array:
        """One group's tiles lie end to end, so they need no plan and no gather."""
        tokens = len(x)
        tile_size = min(padded_rows(tokens), WARPGROUP_ROWS)
        start = jnp.arange(0, tokens, tile_size, jnp.int32)
        tiles = Tiles(jnp.full_like(start, matrix), start, end=start + tile_size)
        by_tile = self._multiply_tiles(tiles, tile_size, jnp.pad(x, [(0, -tokens % tile_size), (0, 0)]), stack)
        return by_tile.reshape(len(start) * tile_size, -1)[:tokens]

    def _multiply_tiles(self, tiles: Tiles, tile_size: int, x: Array, stack: Array | ScaledMatrix) -> Array:
        if isinstance(stack, ScaledMatrix):
            return mosaic_scaled.multiply_tiles(self.mosaic, tiles, tile_size, x, stack)
        return _multiply_plain_tiles(self.mosaic, tiles, tile_size, x, stack)


def _multiply_plain_tiles(mosaic: Mosaic, tiles: Tiles, tile_size: int, x: Array, stack: Array) -> Array:
    _, outputs, inputs = stack.shape
    block_outputs = math.gcd(outputs, _MAX_BLOCK_OUTPUTS)
    block_inputs = math.gcd(inputs, _MAX_BLOCK_INPUTS)
    output_blocks = outputs // block_outputs
    stage_bytes = block_inputs * (tile_size * x.dtype.itemsize + block_outputs * stack.dtype.itemsize)
    stages = mosaic.stages_that_fit(_STAGES, stage_bytes, other_bytes=0)

    def body(tiles: Any, x: Any, stack: Any, out: Any, x_blocks: Any, weight_blocks: Any, barriers: Any) -> None:
        program = lax.axis_index("program")
        tile = lax.div(program, output_blocks)
        own_outputs = pl.ds(lax.rem(program, output_blocks) * block_outputs, block_outputs)
        expert, start, end = (field[tile] for field in tiles)

        def copies_of(step: Any, stage: Any) -> list[Copy]:
            own_inputs = pl.ds(step * block_inputs, block_inputs)
            return [
                (x.at[pl.ds(pl.multiple_of(start, TILE_ROWS), tile_size), own_inputs], x_blocks.at[stage]),
                (stack.at[expert, own_outputs, own_inputs], weight_blocks.at[stage]),
            ]

        def add_block(_step: Array, stage: Array, sums: Array) -> Array:
            return sums + mosaic.matmul(x_blocks.at[stage], weight_blocks.at[stage], is_b_transposed=True)

        @pl.when(start < end)
        def _() -> None:
            zeros = mosaic.full((tile_size, block_outputs), 0)
            sums = mosaic.pipeline(barriers, stages, inputs // block_inputs, copies_of, add_block, zeros)
            mosaic.store(out.at[tile, :, own_outputs], sums)

    scratch = (
        mosaic.shared((stages, tile_size, block_inputs), x.dtype, tile_size),
        mosaic.shared((stages, block_outputs, block_inputs), stack.dtype, block_outputs),
        mosaic.barriers(stages, copies=2),
    )
    result = jax.ShapeDtypeStruct((len(tiles.start), tile_size, outputs), jnp.float32)
    return mosaic.kernel(body, result, scratch, len(tiles.start) * output_blocks, "grouped_matmul")(tiles, x, stack)
