"""Implements the grouped matmul in Mosaic GPU, on a quantized checkpoint's weights.

Each block of weights is widened into shared memory, and multiplied from there. A block's inputs are made of runs, each
of which lies within one group. There is just one run, unless the groups are too narrow to be copied, as NVFP4's are.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float

from intarsia.ops.dtypes import INT4, widened
from intarsia.ops.experts.contract import Tiles
from intarsia.ops.experts.gpu_tiles import LARGE_SIDE, LARGE_TILE_INPUTS, SMALL_SIDE
from intarsia.ops.matmul.scaled import ScaledMatrix, planes_of, values_in
from intarsia.ops.mosaic import TILE_ROWS, Copy, Mosaic, along_rows, iota

MIN_RUN_INPUTS = 16
_MAX_BLOCK_INPUTS = 128
# Each further run costs a selection for every weight, and this is the narrowest block that wgmma takes.
_BLOCK_INPUTS_IN_RUNS = 64
_STAGES = 3


def multiply_tiles(
    mosaic: Mosaic, tiles: Tiles, tile_size: int, x: Float[Array, "pairs in"], stack: ScaledMatrix
) -> Float[Array, "tiles tile_size out"]:
    scheme = stack.scheme
    planes = planes_of(scheme)
    _, plane_outputs, inputs = stack.packed.codes.shape
    if tile_size == LARGE_SIDE:
        block_outputs = math.gcd(plane_outputs, LARGE_SIDE // planes)
        block_inputs = math.gcd(scheme.group_size, LARGE_TILE_INPUTS)
    else:
        block_outputs = math.gcd(plane_outputs, SMALL_SIDE)
        block_inputs = math.gcd(scheme.group_size, _MAX_BLOCK_INPUTS)
    run_inputs = block_inputs
    if run_inputs == MIN_RUN_INPUTS:
        block_inputs = math.gcd(inputs, _BLOCK_INPUTS_IN_RUNS)
    runs = block_inputs // run_inputs
    output_blocks = plane_outputs // block_outputs
    stage_bytes = block_inputs * (tile_size * x.dtype.itemsize + block_outputs)
    stages = mosaic.stages_that_fit(_STAGES, stage_bytes, other_bytes=block_outputs * block_inputs * x.dtype.itemsize)

    def body(tiles: Any, x: Any, packed: Any, out: Any, *scratch: Any) -> None:
        x_blocks, code_blocks, weights, barriers = scratch
        program = lax.axis_index("program")
        tile = lax.div(program, output_blocks)
        first_output = lax.rem(program, output_blocks) * block_outputs
        own_outputs = pl.ds(first_output, block_outputs)
        expert, start, end = (field[tile] for field in tiles)

        def copies_of(step: Any, stage: Any) -> list[Copy]:
            own_inputs = pl.ds(step * block_inputs, block_inputs)
            return [
                (x.at[pl.ds(pl.multiple_of(start, TILE_ROWS), tile_size), own_inputs], x_blocks.at[stage]),
                (packed.codes.at[expert, own_outputs, own_inputs], code_blocks.at[stage]),
            ]

        def add_plane(step: Array, stage: Array, plane: int, sums: Array) -> Array:
            def load_run(factors: Any, dtype: Any, run: int) -> Float[Array, "block_outputs block_inputs"]:
                group = lax.div(step * runs + run, scheme.group_size // run_inputs)
                bits = mosaic.load(factors.at[expert, plane, group, own_outputs])
                # A chip converts FP8 in pairs, and a thread holds no two neighbouring factors.
                return along_rows(widened(bits, dtype, has_fp8=False), weights.shape)

            def load_factors(factors: Any, dtype: Any) -> Float[Array, "block_outputs block_inputs"]:
                by_weight = load_run(factors, dtype, 0)
                for run in range(1, runs):
                    is_earlier = iota(weights.shape, 1) < run * run_inputs
                    by_weight = jnp.where(is_earlier, by_weight, load_run(factors, dtype, run))
                return by_weight

            values = values_in(mosaic.load(code_blocks.at[stage]), plane, scheme, mosaic.chip.has_fp8)
            values -= load_factors(packed.zero_points, INT4) if scheme.has_zero_points else scheme.midpoint
            mosaic.store(weights, values * load_factors(packed.scales, scheme.scale_dtype))
            mosaic.fence()
            return mosaic.matmul(x_blocks.at[stage], weights, is_b_transposed=True, onto=sums)

        def add_block(step: Array, stage: Array, sums: list[Array]) -> list[Array]:
            return [add_plane(step, stage, plane, earlier) for plane, earlier in enumerate(sums)]

        @pl.when(start < end)
        def _() -> None:
            zeros = [mosaic.full((tile_size, block_outputs), 0) for _ in range(planes)]
            sums = mosaic.pipeline(barriers, stages, inputs // block_inputs, copies_of, add_block, zeros)
            for plane, result in enumerate(sums):
                mosaic.store(out.at[tile, :, pl.ds(plane * plane_outputs + first_output, block_outputs)], result)

    scratch = (
        mosaic.shared((stages, tile_size, block_inputs), x.dtype, tile_size),
        mosaic.shared((stages, block_outputs, block_inputs), stack.packed.codes.dtype, block_outputs),
        mosaic.shared((block_outputs, block_inputs), x.dtype),
        mosaic.barriers(stages, copies=2),
    )
    result = jax.ShapeDtypeStruct((len(tiles.start), tile_size, planes * plane_outputs), jnp.float32)
    kernel = mosaic.kernel(body, result, scratch, len(tiles.start) * output_blocks, "scaled_matmul")
    return kernel(tiles, x, stack.packed)[:, :, : stack.outputs]
