"""Implements the grouped matmul in Pallas's Triton. Each program multiplies a tile of pairs by a block of outputs."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from intarsia.ops.dtypes import precision_for
from intarsia.ops.experts import triton_scaled
from intarsia.ops.experts.contract import ExpertKernel, Tiles
from intarsia.ops.experts.gpu_tiles import LARGE_SIDE, SMALL_SIDE, triton_warps, wants_large_tiles
from intarsia.ops.experts.ranking import Counting
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.gpu_chip import GpuChip
from intarsia.ops.integers import ceil_div, clamp
from intarsia.ops.matmul.formats import BitsMatrix
from intarsia.ops.matmul.linear import Matrix
from intarsia.ops.matmul.output_scales import without_output_scales
from intarsia.ops.matmul.scaled import ScaledMatrix
from intarsia.ops.triton import triton_call

_MIN_TILE_PAIRS = 16  # Triton multiplies no matrix with a shorter side.
_BLOCK_INPUTS = 64


@dataclass(frozen=True)
class TritonExperts(ExpertKernel):
    on_cpu: bool
    chip: GpuChip

    name = "pallas-triton"
    ranking = Counting()

    def takes(self, stack: Matrix, dtype: np.dtype) -> bool:
        stack = without_output_scales(stack)
        return not isinstance(stack, ScaledMatrix) or triton_scaled.takes(stack)

    def multiply(self, x: Array, stack: Matrix, first: Array, group_sizes: Array) -> Array:
        if not self.takes(stack, x.dtype):
            return XlaExperts().multiply(x, stack, first, group_sizes)
        pairs = len(x)
        if wants_large_tiles(x, len(group_sizes)):
            tile_size = LARGE_SIDE
        else:
            average_group = ceil_div(pairs, len(group_sizes))
            tile_size = clamp(pl.next_power_of_2(average_group), _MIN_TILE_PAIRS, SMALL_SIDE)
        tiles = Tiles.of(group_sizes, pairs, tile_size)
        tiles = tiles._replace(expert=first + tiles.expert)
        if isinstance(stack, ScaledMatrix):
            return triton_scaled.multiply(tiles, tile_size, x, stack, self.chip, interpret=self.on_cpu)
        if isinstance(stack, BitsMatrix):  # This happens only when the kernel is interpreted.
            stack = stack.bits.view(stack.dtype)
        assert isinstance(stack, Array)
        outputs = stack.shape[1]
        block_outputs = max(tile_size, SMALL_SIDE)
        kernel = triton_call(
            partial(_kernel, tile_size, block_outputs),
            jax.ShapeDtypeStruct((pairs, outputs), jnp.float32),
            grid=(len(tiles.start), ceil_div(outputs, block_outputs)),
            warps=triton_warps(tile_size),
            stages=3,
            interpret=self.on_cpu,
            name="grouped_matmul",
        )
        return kernel(tiles, x, stack)


def _kernel(tile_size: int, block_outputs: int, tiles: Tiles, x: Any, stack: Any, out: Any) -> None:
    outputs, inputs = stack.shape[1:]
    tile = pl.program_id(0)
    output = pl.program_id(1) * block_outputs + jnp.arange(block_outputs)
    expert = tiles.expert[tile]
    start = tiles.start[tile]
    end = tiles.end[tile]
    pair = start + jnp.arange(tile_size)[:, None]

    def add_block(block: Array, sums: Array) -> Array:
        column = block * _BLOCK_INPUTS + jnp.arange(_BLOCK_INPUTS)[None]
        is_input = column < inputs
        a = pltriton.load(x.at[pair, column], mask=(pair < end) & is_input, other=0)
        b = pltriton.load(
            stack.at[expert, output[:, None], column], mask=(output[:, None] < outputs) & is_input, other=0
        )
        return sums + jnp.dot(
            a, b.astype(a.dtype).T, precision=precision_for(a.dtype), preferred_element_type=jnp.float32
        )

    @pl.when(start < end)
    def _() -> None:
        zeros = jnp.zeros((tile_size, block_outputs), jnp.float32)
        sums = lax.fori_loop(0, ceil_div(inputs, _BLOCK_INPUTS), add_block, zeros)
        pltriton.store(out.at[pair, output[None]], sums, mask=(pair < end) & (output[None] < outputs))
