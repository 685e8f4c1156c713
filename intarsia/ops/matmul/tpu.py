"""Lays weights out in whole tiles, as a TPU's grouped matmuls take them. ops/tpu_layout.py says why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Float, Int, Shaped, UInt8

from intarsia.ops.dtypes import raw_bits
from intarsia.ops.integers import ceil_div, round_up
from intarsia.ops.matmul.formats import Int8Format, Shape, WeightFormat
from intarsia.ops.matmul.kernel import XlaMatmul
from intarsia.ops.matmul.linear import CustomMatrix, linear
from intarsia.ops.matmul.scaled import GroupedKernel, ScaledFormat
from intarsia.ops.quantization import QuantizedBlock, Scheme
from intarsia.ops.tpu_layout import LANES, in_whole_tiles

WORD = np.dtype(np.int32)
WORD_BITS = 32
CODES_PER_WORD = 8
STRIP_INPUTS = 8  # These are the rows of one tile of words, which must all lie in one group.


@dataclass(frozen=True)
class TpuMatmul(XlaMatmul):
    """Leaves plain dense layers to XLA, and lays out experts and quantized matrices for the grouped kernel."""

    def expert_format(self, dtype: np.dtype, may_round: bool = False) -> WeightFormat:
        if dtype == np.float16:  # A TPU's kernels cannot load float16.
            return self.format(dtype)
        aligned = AlignedFormat(dtype)
        return Int8Format(aligned) if dtype == np.int8 else aligned

    def _codes_format(self, scheme: Scheme) -> WeightFormat:
        if self.scaled_kernel is None or scheme.group_size % STRIP_INPUTS:
            return ScaledFormat(scheme, self.on_cpu, kernel=None)
        return WordFormat(scheme, self.scaled_kernel)


@dataclass(frozen=True)
class AlignedFormat:
    """Holds an expert's matrix with its inputs or its outputs last, whichever takes less padding."""

    dtype: np.dtype

    def specs(self, shape: Shape) -> Sequence[Spec]:
        outputs, inputs = shape
        if self.has_inputs_last(shape):
            return [Spec(in_whole_tiles(outputs, inputs, self.dtype), self.dtype)]
        if self.dtype == np.int8:  # The kernel widens whole lanes of inputs.
            inputs = round_up(inputs, LANES)
        return [Spec(in_whole_tiles(inputs, outputs, self.dtype), self.dtype)]

    def pack(self, block: np.ndarray) -> Sequence[np.ndarray]:
        bits = block.astype(self.dtype, copy=False).view(raw_bits(self.dtype))  # NumPy moves its own types faster.
        [spec] = self.specs(block.shape)
        return [_padded(bits if self.has_inputs_last(block.shape) else bits.T, spec.shape).view(self.dtype)]

    def unpack(self, arrays: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        return self.leaf(arrays, shape).plain

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> "AlignedMatrix":
        return AlignedMatrix(arrays[0], shape, self.has_inputs_last(shape))

    def has_inputs_last(self, shape: Shape) -> bool:
        outputs, inputs = shape
        as_stored = math.prod(in_whole_tiles(outputs, inputs, self.dtype))
        return self.dtype != np.int8 and as_stored <= math.prod(in_whole_tiles(inputs, outputs, self.dtype))


@struct.dataclass
class AlignedMatrix(CustomMatrix):
    values: Shaped[Array, "*layers rows columns"]  # The padding is finite.
    shape: Shape = struct.field(pytree_node=False)  # This is the outputs and the inputs, without the padding.
    has_inputs_last: bool = struct.field(pytree_node=False)

    @property
    def padded_shape(self) -> Shape:
        """Returns the counts of the outputs and the inputs, with the padding."""
        rows, columns = self.values.shape[-2:]
        return (rows, columns) if self.has_inputs_last else (columns, rows)

    @property
    def plain(self) -> Any:
        """Returns one layer as (outputs, inputs)."""
        outputs, inputs = self.shape
        return (self.values if self.has_inputs_last else self.values.T)[:outputs, :inputs]

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        return linear(x, self.plain, dtype=jnp.float32)

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, values=self.values[layer])


@dataclass(frozen=True)
class WordFormat:
    """Holds a quantized matrix with its outputs last, and with whatever is narrower than FP8 in 32-bit words.

    Every TPU can shift and mask words, but not every one can load float16 or convert 4-bit types.

    A tile of 8 rows of words has the 4-bit codes of 64 inputs: nibble n of row r is input 8n + r. So each shift gives a
    strip of 8 neighbouring inputs. The factors are rows of words too: first the scales, and then the zero points, each
    with as many neighbouring groups in a word as fit.
    """

    scheme: Scheme
    kernel: GroupedKernel

    def specs(self, shape: Shape) -> Sequence[Spec]:
        outputs, inputs = (round_up(size, LANES) for size in shape)
        rows = scale_rows(self.scheme, inputs)
        if self.scheme.has_zero_points:
            rows += ceil_div(ceil_div(inputs, self.scheme.group_size), WORD.itemsize)
        factors = Spec(in_whole_tiles(rows, outputs, WORD), WORD)
        if self.scheme.bits == 8:
            return [Spec((inputs, outputs), self.scheme.element), factors]
        return [Spec((inputs // CODES_PER_WORD, outputs), WORD), factors]

    def pack(self, block: QuantizedBlock) -> Sequence[np.ndarray]:
        codes_spec, factors_spec = self.specs(block.shape)
        outputs, inputs = (round_up(size, LANES) for size in block.shape)
        groups = ceil_div(inputs, self.scheme.group_size)
        factors = [_in_words(one, groups) for one in (block.scales, block.zero_points) if one is not None]
        if self.scheme.bits == 8:
            codes = _padded(block.codes.T, (inputs, outputs))
        else:
            codes = _in_nibbles(_padded(block.codes, (outputs, inputs)))
        return [codes.view(codes_spec.dtype), _padded(np.concatenate(factors), factors_spec.shape)]

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> "WordMatrix":
        codes, factors = arrays
        return WordMatrix(codes, factors, None, shape, self.scheme, self.kernel)


@struct.dataclass
class WordMatrix(CustomMatrix):
    codes: Shaped[Array, "*layers code_rows out"]
    factors: Int[Array, "*layers factor_rows out"]
    layer: Int[Array, ""] | None  # The kernel gets all layers, and finds this one itself.
    shape: Shape = struct.field(pytree_node=False)  # This is the outputs and the inputs, without the padding.
    scheme: Scheme = struct.field(pytree_node=False)
    kernel: GroupedKernel = struct.field(pytree_node=False)

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, layer=layer)

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        """Multiplies by a dense layer as by one expert."""
        if self.layer is None:
            return jax.tree.map(lambda array: array[None], self).at_layer(jnp.int32(0)).multiply(x, live)
        return self.kernel.multiply(x, self, self.layer, jnp.array([len(x)], jnp.int32))


def scale_rows(scheme: Scheme, padded_inputs: int) -> int:
    """Counts the rows of a `WordMatrix`'s factors that hold scales."""
    groups = ceil_div(padded_inputs, scheme.group_size)
    return ceil_div(groups * scheme.scale_dtype.itemsize, WORD.itemsize)


def _in_words(factors: Shaped[np.ndarray, "out own_groups"], groups: int) -> Int[np.ndarray, "rows out"]:
    """Pads each output's factors to `groups`, and puts the earlier ones in a word's lower bits."""
    bits = factors.view(raw_bits(factors.dtype))
    return _padded(bits, (len(bits), round_up(groups, WORD.itemsize // bits.itemsize))).view(WORD).T


def _in_nibbles(codes: UInt8[np.ndarray, "out in"]) -> UInt8[np.ndarray, "code_rows 4*out"]:
    """Gives the bytes of the words that hold 4-bit codes."""
    outputs = len(codes)
    strips = codes.view(np.uint64)
    two_strips = (strips[:, 0::2] | strips[:, 1::2] << np.uint64(4)).view(np.uint8)
    by_byte = two_strips.reshape(outputs, -1, WORD.itemsize, STRIP_INPUTS).transpose(2, 1, 3, 0)
    words = np.empty((*by_byte.shape[1:], WORD.itemsize), np.uint8)
    for place, own in enumerate(by_byte):
        words[..., place] = own
    return words.reshape(-1, outputs * WORD.itemsize)


def _padded(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Gives the array in row-major order, with zeros after each axis."""
    if array.shape == shape:
        return np.ascontiguousarray(array)
    padded = np.zeros(shape, array.dtype)
    padded[: array.shape[0], : array.shape[1]] = array
    return padded
