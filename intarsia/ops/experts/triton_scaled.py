"""Implements the grouped matmul in Triton, on a quantized checkpoint's weights.

A block of inputs lies within one group. Its bare codes are exact in 16 bits, so they are multiplied as they are, and
the product is scaled.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Float

from intarsia.ops.dtypes import INT4, precision_for, widened
from intarsia.ops.experts.contract import Tiles
from intarsia.ops.experts.gpu_tiles import LARGE_SIDE, LARGE_TILE_INPUTS, SMALL_SIDE, triton_warps
from intarsia.ops.gpu_chip import GpuChip
from intarsia.ops.integers import ceil_div
from intarsia.ops.matmul.scaled import ScaledMatrix, planes_of, values_in
from intarsia.ops.quantization import Scheme
from intarsia.ops.triton import triton_call

_MIN_BLOCK_INPUTS = 16  # Triton multiplies no matrix with a shorter side.
_MAX_BLOCK_INPUTS = 128
# A decode has too few tiles to occupy a GPU. So its inputs are split between programs, until there are about this many.
_WANTED_PROGRAMS = 512
_MAX_SPLITS = 8


class _Launch(NamedTuple):
    scheme: Scheme
    tile_size: int
    block_outputs: int  # A block has this many in each plane.
    block_inputs: int
    blocks_per_split: int
    has_fp8: bool


def takes(stack: ScaledMatrix) -> bool:
    return stack.scheme.group_size % _MIN_BLOCK_INPUTS == 0


def multiply(
    tiles: Tiles, tile_size: int, x: Float[Array, "pairs in"], stack: ScaledMatrix, chip: GpuChip, interpret: bool
) -> Float[Array, "pairs out"]:
    pairs, inputs = x.shape
    plane_outputs = stack.packed.codes.shape[1]
    planes = planes_of(stack.scheme)
    if tile_size == LARGE_SIDE:
        block_outputs = LARGE_SIDE // planes
        block_inputs = math.gcd(stack.scheme.group_size, LARGE_TILE_INPUTS)
    else:
        block_outputs = SMALL_SIDE
        block_inputs = math.gcd(stack.scheme.group_size, _MAX_BLOCK_INPUTS)
    blocks = inputs // block_inputs
    grid = len(tiles.start), ceil_div(plane_outputs, block_outputs)
    most_splits = min(max(_WANTED_PROGRAMS // math.prod(grid), 1), _MAX_SPLITS)
    splits = max(count for count in range(1, most_splits + 1) if blocks % count == 0)
    kernel = triton_call(
        partial(_kernel, _Launch(stack.scheme, tile_size, block_outputs, block_inputs, blocks // splits, chip.has_fp8)),
        jax.ShapeDtypeStruct((splits, pairs, planes, plane_outputs), jnp.float32),
        grid=(*grid, splits),
        warps=triton_warps(tile_size),
        stages=3,
        interpret=interpret,
        name="scaled_matmul",
    )
    return kernel(tiles, x, stack.packed).sum(0).reshape(pairs, -1)[:, : stack.outputs]


def _kernel(launch: _Launch, tiles: Tiles, x: Any, packed: Any, out: Any) -> None:
    scheme = launch.scheme
    tile = pl.program_id(0)
    output = pl.program_id(1) * launch.block_outputs + jnp.arange(launch.block_outputs)
    split = pl.program_id(2)
    is_output = output < packed.codes.shape[1]
    expert = tiles.expert[tile]
    start = tiles.start[tile]
    end = tiles.end[tile]
    pair = start + jnp.arange(launch.tile_size)[:, None]

    def add_block(block: Array, sums: list[Array]) -> list[Array]:
        column = block * launch.block_inputs + jnp.arange(launch.block_inputs)[None]
        group = lax.div(block, scheme.group_size // launch.block_inputs)
        is_column = column < x.shape[1]  # This is always true, but a mask must have the whole shape.
        inputs = pltriton.load(x.at[pair, column], mask=(pair < end) & is_column, other=0)
        codes = pltriton.load(
            packed.codes.at[expert, output[:, None], column], mask=is_output[:, None] & is_column, other=0
        )

        def load_factors(factors: Any, plane: int) -> Array:
            return pltriton.load(factors.at[expert, plane, group, output], mask=is_output, other=0)

        def scaled_product(plane: int) -> Array:
            values = values_in(codes, plane, scheme, launch.has_fp8)
            if scheme.has_zero_points:
                values -= widened(load_factors(packed.zero_points, plane), INT4)[:, None]
            elif scheme.midpoint:
                values -= scheme.midpoint
            weights = values.astype(x.dtype).T
            product = jnp.dot(inputs, weights, precision=precision_for(x.dtype), preferred_element_type=jnp.float32)
            return product * widened(load_factors(packed.scales, plane), scheme.scale_dtype, launch.has_fp8)[None]

        return [earlier + scaled_product(plane) for plane, earlier in enumerate(sums)]

    @pl.when(start < end)
    def _() -> None:
        zeros = [jnp.zeros((launch.tile_size, launch.block_outputs), jnp.float32)] * planes_of(scheme)
        first_block = split * launch.blocks_per_split
        sums = lax.fori_loop(first_block, first_block + launch.blocks_per_split, add_block, zeros)
        for plane, result in enumerate(sums):
            pltriton.store(out.at[split, pair, plane, output[None]], result, mask=(pair < end) & is_output[None])
