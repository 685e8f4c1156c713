"""Implements the grouped matmul in Mosaic GPU. Each program multiplies one tile of pairs by one block of outputs.

Mosaic has no masked loads or stores. So a tile also reads its neighbours' pairs, whose results nobody uses, and
writes to a place of its own, from which XLA gathers.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from intarsia.ops.attention.contract import ragged_index
from intarsia.ops.experts import mosaic_scaled
from intarsia.ops.experts.contract import ExpertKernel, Tiles
from intarsia.ops.experts.gpu_tiles import LARGE_SIDE, LARGE_TILE_INPUTS, SMALL_SIDE, wants_large_tiles
from intarsia.ops.experts.ranking import Counting
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.integers import ceil_div
from intarsia.ops.matmul.formats import BitsMatrix
from intarsia.ops.matmul.linear import Matrix
from intarsia.ops.matmul.output_scales import without_output_scales
from intarsia.ops.matmul.scaled import ScaledMatrix
from intarsia.ops.mosaic import TILE_ROWS, Copy, Mosaic, padded_rows

_MIN_BLOCK = 32  # This holds for inputs and for outputs.
_MAX_BLOCK_INPUTS = 128
_STAGES = 3


@dataclass(frozen=True)
class MosaicExperts(ExpertKernel):
    mosaic: Mosaic

    name = "pallas-mosaic"
    ranking = Counting()

    def takes(self, stack: Matrix, dtype: np.dtype) -> bool:
        stack = without_output_scales(stack)
        if isinstance(stack, ScaledMatrix) and stack.scheme.group_size % mosaic_scaled.MIN_RUN_INPUTS:
            return False
        return all(side % _MIN_BLOCK == 0 for side in _sides_of(stack))

    def multiply(self, x: Array, stack: Matrix, first: Array, group_sizes: Array) -> Array:
        if not self.takes(stack, x.dtype):
            return XlaExperts().multiply(x, stack, first, group_sizes)
        if isinstance(stack, BitsMatrix):  # This happens only when the kernel is interpreted.
            stack = stack.bits.view(stack.dtype)
        assert isinstance(stack, Array | ScaledMatrix)
        pairs = len(x)
        experts = len(group_sizes)
        largest_tile = LARGE_SIDE if wants_large_tiles(x, experts) else SMALL_SIDE
        if experts == 1:
            return self._multiply_one_group(x, stack, first, group_sizes[0], min(padded_rows(pairs), largest_tile))
        tile_size = min(padded_rows(ceil_div(pairs, experts) + TILE_ROWS - 1), largest_tile)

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

    def _multiply_one_group(
        self, x: Array, stack: Array | ScaledMatrix, matrix: Array, group_size: Array, tile_size: int
    ) -> Array:
        """Multiplies a single group, whose tiles lie end to end and so need no plan and no gather."""
        tokens = len(x)
        start = jnp.arange(0, tokens, tile_size, jnp.int32)
        tiles = Tiles(jnp.full_like(start, matrix), start, end=jnp.minimum(start + tile_size, group_size))
        by_tile = self._multiply_tiles(tiles, tile_size, jnp.pad(x, [(0, -tokens % tile_size), (0, 0)]), stack)
        return by_tile.reshape(len(start) * tile_size, -1)[:tokens]

    def _multiply_tiles(self, tiles: Tiles, tile_size: int, x: Array, stack: Array | ScaledMatrix) -> Array:
        if isinstance(stack, ScaledMatrix):
            return mosaic_scaled.multiply_tiles(self.mosaic, tiles, tile_size, x, stack)
        return _multiply_plain_tiles(self.mosaic, tiles, tile_size, x, stack)


def _sides_of(stack: Any) -> tuple[int, ...]:
    """Gives the sizes that a block's outputs and inputs must divide."""
    if isinstance(stack, ScaledMatrix):
        return stack.packed.codes.shape[-2:]
    if isinstance(stack, BitsMatrix):
        return stack.bits.shape[-2:]
    return stack.shape[-2:]


def _multiply_plain_tiles(mosaic: Mosaic, tiles: Tiles, tile_size: int, x: Array, stack: Array) -> Array:
    _, outputs, inputs = stack.shape
    if tile_size == LARGE_SIDE:
        block_outputs = math.gcd(outputs, LARGE_SIDE)
        block_inputs = math.gcd(inputs, LARGE_TILE_INPUTS)
    else:
        block_outputs = math.gcd(outputs, SMALL_SIDE)
        block_inputs = math.gcd(inputs, _MAX_BLOCK_INPUTS)
    output_blocks = outputs // block_outputs
    stage_bytes = block_inputs * (tile_size * x.dtype.itemsize + block_outputs * stack.dtype.itemsize)
    # Unless it is widened once, each warp widens all of a block's int8 for itself. That suits only the few pairs of a
    # small tile.
    widens_once = tile_size == LARGE_SIDE and stack.dtype == jnp.int8
    wide_bytes = block_outputs * block_inputs * x.dtype.itemsize if widens_once else 0
    stages = mosaic.stages_that_fit(_STAGES, stage_bytes, wide_bytes)

    def body(tiles: Any, x: Any, stack: Any, out: Any, *scratch: Any) -> None:
        x_blocks, weight_blocks, wide, barriers = scratch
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
            weights = weight_blocks.at[stage]
            if widens_once:
                values = mosaic.load(weights).astype(jnp.float32)
                if mosaic.chip.generation == 8:  # It has no instruction from int8 straight to bfloat16.
                    values = lax.optimization_barrier(values)
                mosaic.store(wide, values)
                mosaic.fence()
                weights = wide
            return mosaic.matmul(x_blocks.at[stage], weights, is_b_transposed=True, onto=sums)

        @pl.when(start < end)
        def _() -> None:
            zeros = mosaic.full((tile_size, block_outputs), 0)
            sums = mosaic.pipeline(barriers, stages, inputs // block_inputs, copies_of, add_block, zeros)
            mosaic.store(out.at[tile, :, own_outputs], sums)

    scratch = (
        mosaic.shared((stages, tile_size, block_inputs), x.dtype, tile_size),
        mosaic.shared((stages, block_outputs, block_inputs), stack.dtype, block_outputs),
        mosaic.shared((block_outputs, block_inputs), x.dtype) if widens_once else None,
        mosaic.barriers(stages, copies=2),
    )
    result = jax.ShapeDtypeStruct((len(tiles.start), tile_size, outputs), jnp.float32)
    return mosaic.kernel(body, result, scratch, len(tiles.start) * output_blocks, "grouped_matmul")(tiles, x, stack)
