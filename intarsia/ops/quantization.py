"""Holds a quantized checkpoint's weights in one form, whichever library wrote them: (code - zero point) x scale.

NVFP4 multiplies that by one more number for the whole matrix. Matrices are fused along their outputs, so here each
output has its own copy of it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float, Float32, UInt8

from intarsia.ops.dtypes import FP4, FP8, INT4

INT4_MIDPOINT = 8  # This is the zero point of symmetric integers.
_ELEMENT_NAMES = {FP8: "FP8", INT4: "int4", FP4: "MXFP4"}


@dataclass(frozen=True)
class Scheme:
    element: np.dtype  # This is FP8, INT4 or FP4.
    group_size: int  # This many neighbouring inputs share each output's scale.
    scale_dtype: np.dtype
    has_zero_points: bool = False
    # With GPTQ's activation order, a group's inputs are neighbours only once they have been sorted.
    is_reordered: bool = False
    has_output_scales: bool = False  # If True, each output has a float32 scale on top of its groups' scales.

    @property
    def name(self) -> str:
        if self.element == FP4 and self.scale_dtype == FP8:
            return "NVFP4"
        return _ELEMENT_NAMES[self.element]

    @property
    def bits(self) -> int:
        return 8 if self.element == FP8 else 4

    @property
    def midpoint(self) -> int:
        """Returns what is subtracted where there are no zero points."""
        return INT4_MIDPOINT if self.element == INT4 else 0

    def for_inputs(self, inputs: int) -> Self:
        """Returns the scheme with groups that divide a matrix's inputs, or a shard's share of them.

        The scales are then repeated.
        """
        return replace(self, group_size=math.gcd(self.group_size, inputs))

    def bytes_per_output(self, inputs: int) -> int:
        group_bytes = self.scale_dtype.itemsize + self.has_zero_points
        size = inputs * self.bits // 8 + inputs // self.group_size * group_bytes
        if self.has_output_scales:
            size += np.float32().itemsize
        return size


@dataclass(frozen=True)
class QuantizedBlock:
    """Some outputs of a matrix, on the host."""

    scheme: Scheme
    codes: UInt8[np.ndarray, "out in"]  # Each code has a byte of its own.
    scales: Float[np.ndarray, "out groups"]
    zero_points: UInt8[np.ndarray, "out groups"] | None
    output_scales: Float32[np.ndarray, " out"] | None = None

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Self:
        """Joins blocks along their outputs."""
        scheme = blocks[0].scheme
        codes = np.concatenate([block.codes for block in blocks])
        scales = np.concatenate([block.scales for block in blocks])
        zero_points = _joined_if_there([block.zero_points for block in blocks])
        output_scales = _joined_if_there([block.output_scales for block in blocks])
        return cls(scheme, codes, scales, zero_points, output_scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def size(self) -> int:
        return self.codes.size

    def padded(self, outputs: int) -> Self:
        """Pads the block to more outputs, whose weights are finite."""
        if outputs == len(self.codes):
            return self

        def pad(array: np.ndarray) -> np.ndarray:
            return array.take(np.arange(outputs), axis=0, mode="clip")  # This repeats the last output.

        output_scales = None if self.output_scales is None else pad(self.output_scales)
        return replace(self._with_factors(pad), codes=pad(self.codes), output_scales=output_scales)

    def regrouped(self, group_size: int) -> Self:
        """Divides the block's groups into smaller ones."""
        repeated = self._with_factors(lambda factors: factors.repeat(self.scheme.group_size // group_size, axis=1))
        return replace(repeated, scheme=replace(self.scheme, group_size=group_size))

    def widened(self) -> Float[np.ndarray, "out in"]:
        """Returns the weights in float32."""
        values = self.codes.view(self.scheme.element).astype(np.float32).reshape(*self.scales.shape, -1)
        values -= self.scheme.midpoint if self.zero_points is None else self.zero_points[:, :, None]
        values *= self.scales.astype(np.float32)[:, :, None]
        if self.output_scales is not None:
            values *= self.output_scales[:, None, None]
        return values.reshape(self.shape)

    def _with_factors(self, change: Callable[[np.ndarray], np.ndarray]) -> Self:
        zero_points = None if self.zero_points is None else change(self.zero_points)
        return replace(self, scales=change(self.scales), zero_points=zero_points)


def _joined_if_there(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
    present = [array for array in arrays if array is not None]
    return np.concatenate(present) if present else None
