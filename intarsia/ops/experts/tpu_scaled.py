"""Implements the grouped matmul on a TPU, on weights that stay packed in memory: FP8, FP4, int4 and int8.

A step of the grid is a visit of one expert to one tile of pairs, for one block of outputs with all their inputs. The
block is widened into VMEM at an expert's first visit, and its later visits use that again.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float, Int, Shaped

from intarsia.ops.attention.contract import ragged_index
from intarsia.ops.dtypes import precision_for, widened, widened_by_integers
from intarsia.ops.integers import ceil_div, clamp, round_up
from intarsia.ops.matmul.tpu import CODES_PER_WORD, STRIP_INPUTS, WORD, WORD_BITS, scale_rows
from intarsia.ops.quantization import Scheme
from intarsia.ops.tpu_layout import LANES, VECTOR_MEMORY_BYTES, even_block

_BUFFER_BYTES = 32 * 2**20  # The rest of `VECTOR_MEMORY_BYTES` is left to the compiler.
_MIN_TILE_PAIRS = 16
_TILE_PAIRS = 128
_LARGE_TILE_PAIRS = 256  # This is for groups that fill such tiles.
_MAX_BLOCK_OUTPUTS = 1024
_CHUNK_INPUTS = LANES  # This many are widened in one turn of a loop.


class _Visits(NamedTuple):
    """A list that is prefetched into scalar memory. A tile's visits are neighbours, and so are an expert's."""

    matrix: Int[Array, " visits"]  # This is the expert's place in the stack.
    tile: Int[Array, " visits"]
    start: Int[Array, " visits"]  # These two bound the expert's group, among all pairs.
    end: Int[Array, " visits"]


def multiply(
    x: Float[Array, "pairs in"],
    codes: Shaped[Array, "matrices code_rows out"],
    factors: Int[Array, "matrices factor_rows out"] | None,
    scheme: Scheme | None,
    first: Int[Array, ""],
    group_sizes: Int[Array, " experts"],
    interpret: Any,
) -> Float[Array, "pairs out"]:
    """Takes the arrays of a `WordMatrix`, or int8 with no factors and no scheme. Some group must have a pair."""
    pairs = len(x)
    inputs = round_up(x.shape[1], LANES)
    outputs = codes.shape[2]
    packed_bytes = sum(one.shape[1] * one.dtype.itemsize for one in (codes, factors) if one is not None)
    tile_size, block_outputs = block_sizes(pairs, len(group_sizes), inputs, outputs, packed_bytes, x.dtype)
    x = jnp.pad(x, [(0, -pairs % tile_size), (0, inputs - x.shape[1])])
    visits, count = _list_visits(first, group_sizes, len(x) // tile_size, tile_size)

    def weights_spec(array: Array) -> pl.BlockSpec:
        shape = None, array.shape[1], block_outputs
        return pl.BlockSpec(shape, lambda block, visit, visits: (visits.matrix[visit], 0, block))

    x_spec = pl.BlockSpec((tile_size, inputs), lambda block, visit, visits: (visits.tile[visit], 0))
    out_spec = pl.BlockSpec((tile_size, block_outputs), lambda block, visit, visits: (visits.tile[visit], block))
    kernel = pl.pallas_call(
        partial(_kernel, scheme),
        jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(ceil_div(outputs, block_outputs), count),
            in_specs=[x_spec, weights_spec(codes), None if factors is None else weights_spec(factors)],
            out_specs=out_spec,
            scratch_shapes=[pltpu.VMEM((inputs, block_outputs), x.dtype)],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VECTOR_MEMORY_BYTES
        ),
        interpret=interpret,
        name="scaled_matmul",
    )
    return kernel(visits, x, codes, factors)[:pairs]


def block_sizes(
    pairs: int, experts: int, inputs: int, outputs: int, packed_bytes: int, dtype: np.dtype
) -> tuple[int, int]:
    """Returns the pairs of a tile and the outputs of a block. `packed_bytes` is what one output's weights take."""
    wide_bytes = inputs * dtype.itemsize

    # Whatever is copied in or out has two buffers, and the compiler may spill a copy of each side of the matmul.
    def most_outputs(tile_size: int) -> int:
        per_output = 2 * packed_bytes + 2 * wide_bytes + 3 * tile_size * np.float32().itemsize
        return (_BUFFER_BYTES - 3 * tile_size * wide_bytes) // per_output // LANES * LANES

    wanted = _LARGE_TILE_PAIRS if pairs >= experts * _LARGE_TILE_PAIRS else _TILE_PAIRS
    tile_size = clamp(pl.next_power_of_2(pairs), _MIN_TILE_PAIRS, wanted)
    while tile_size > _MIN_TILE_PAIRS and most_outputs(tile_size) < LANES:
        tile_size //= 2
    return tile_size, even_block(outputs, clamp(most_outputs(tile_size), LANES, _MAX_BLOCK_OUTPUTS))


def _list_visits(first: Array, group_sizes: Array, tiles: int, tile_size: int) -> tuple[_Visits, Int[Array, ""]]:
    """Lists each group with each tile that it overlaps, and counts those visits."""
    ends = jnp.cumsum(group_sizes)
    starts = ends - group_sizes
    tiles_spanned = jnp.where(group_sizes > 0, (ends - 1) // tile_size - starts // tile_size + 1, 0)
    expert, offset, is_live = ragged_index(tiles_spanned, len(group_sizes) + tiles)
    tile = jnp.minimum(starts[expert] // tile_size + offset, tiles - 1)
    return _Visits(first + expert, tile, starts[expert], ends[expert]), is_live.sum()


def _kernel(scheme: Scheme | None, visits: _Visits, x: Any, codes: Any, factors: Any, out: Any, wide: Any) -> None:
    visit = pl.program_id(1)

    @pl.when((visit == 0) | (visits.matrix[visit] != visits.matrix[jnp.maximum(visit - 1, 0)]))
    def _() -> None:
        @pl.loop(0, wide.shape[0] // _CHUNK_INPUTS)
        def _(chunk: Array) -> None:
            weights = _values(codes, chunk, scheme)
            if scheme:
                weights = _scaled(weights, factors, chunk, scheme, wide.shape[0])
            wide[_rows(chunk, _CHUNK_INPUTS), :] = weights.astype(wide.dtype)

    product = jnp.dot(x[...], wide[...], precision=precision_for(x.dtype), preferred_element_type=jnp.float32)
    # Other groups share the tile, so their rows are left as they are.
    pair = visits.tile[visit] * out.shape[0] + lax.broadcasted_iota(jnp.int32, out.shape, 0)
    out[...] = jnp.where((pair >= visits.start[visit]) & (pair < visits.end[visit]), product, out[...])


def _rows(index: Array, count: int) -> Any:
    return pl.ds(pl.multiple_of(index * count, count), count)


def _values(codes: Any, chunk: Array, scheme: Scheme | None) -> Float[Array, "chunk_inputs out"]:
    """Gives one chunk's codes in float32, before their zero points and scales."""
    if scheme is None or scheme.bits == 8:
        return codes[_rows(chunk, _CHUNK_INPUTS), :].astype(jnp.float32)
    words = codes[_rows(chunk, _CHUNK_INPUTS // CODES_PER_WORD), :]
    tiles = [words[row : row + STRIP_INPUTS] for row in range(0, len(words), STRIP_INPUTS)]
    strips = [tile >> shift for tile in tiles for shift in range(0, WORD_BITS, scheme.bits)]
    return widened(jnp.concatenate(strips) & (2**scheme.bits - 1), scheme.element)


def _scaled(values: Array, factors: Any, chunk: Array, scheme: Scheme, inputs: int) -> Array:
    """Applies the zero points and the scales to one chunk, in runs of inputs that each lie within one group."""
    run = math.gcd(scheme.group_size, _CHUNK_INPUTS)
    runs = []
    for start in range(0, _CHUNK_INPUTS, run):
        group = lax.div(chunk * _CHUNK_INPUTS + start, scheme.group_size)
        own = values[start : start + run]
        if scheme.has_zero_points:
            own -= _factor_bits(factors, scale_rows(scheme, inputs), group, itemsize=1).astype(jnp.float32)
        elif scheme.midpoint:
            own -= scheme.midpoint
        bits = _factor_bits(factors, 0, group, scheme.scale_dtype.itemsize)
        runs.append(own * _scales_from(bits, scheme.scale_dtype))
    return jnp.concatenate(runs)


def _factor_bits(factors: Any, first_row: int, group: Array, itemsize: int) -> Int[Array, "1 out"]:
    per_word = WORD.itemsize // itemsize
    words = factors[pl.ds(first_row + lax.div(group, per_word), 1), :]
    if per_word == 1:
        return words
    bits = WORD_BITS // per_word
    return (words >> (lax.rem(group, per_word) * bits)) & (2**bits - 1)


def _scales_from(bits: Int[Array, "1 out"], dtype: np.dtype) -> Float[Array, "1 out"]:
    """Converts the bits of scales to float32, by 32-bit operations alone."""
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(bits << 16, jnp.float32)
    if dtype == jnp.float16:
        return widened_by_integers(bits, jnp.finfo(dtype))
    return widened(bits, dtype, has_fp8=False)
