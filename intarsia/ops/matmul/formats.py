"""The formats in which a weight is held on the device. Each gives a leaf that stays packed there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Float, Int, Int8

from intarsia.ops.matmul.kernel import MatmulKernel
from intarsia.ops.matmul.linear import CustomMatrix, Matrix, at_layer, linear, take_rows

Shape = tuple[int, ...]
_INT8 = np.dtype(np.int8)


class WeightFormat(Protocol):
    def specs(self, shape: Shape) -> Sequence[Spec]:
        """The arrays that hold one weight of this shape."""

    def pack(self, block: np.ndarray) -> Sequence[np.ndarray]:
        """Those arrays, for the weight or for a block of its outputs. Blocks are joined on axis 0."""

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> Any:
        """What the model computes with. The arrays may have a leading layer axis."""


@dataclass(frozen=True)
class VectorFormat:
    """For norms and biases, which are small enough to keep in float32."""

    def specs(self, shape: Shape) -> Sequence[Spec]:
        return [Spec(shape, np.float32)]

    def pack(self, block: np.ndarray) -> Sequence[np.ndarray]:
        return [block.astype(np.float32)]

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> Array:
        return arrays[0]


@dataclass(frozen=True)
class FilterFormat(VectorFormat):
    """For a convolution's filters, which are stored as (channels, width) and used the other way round."""

    def specs(self, shape: Shape) -> Sequence[Spec]:
        return super().specs(shape[::-1])

    def pack(self, block: np.ndarray) -> Sequence[np.ndarray]:
        return super().pack(block.T)


@dataclass(frozen=True)
class FloatFormat:
    kernel: MatmulKernel
    dtype: np.dtype
    may_round: bool = False  # as `MatmulKernel.matrix` takes it

    def specs(self, shape: Shape) -> Sequence[Spec]:
        return [self.kernel.packed_spec(shape[0], shape[1], self.dtype)]

    def pack(self, block: np.ndarray) -> Sequence[np.ndarray]:
        return [self.kernel.pack(block.astype(self.dtype, copy=False))]

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> Matrix:
        return self.kernel.matrix(arrays[0], shape, self.dtype, self.may_round)


@dataclass(frozen=True)
class Int8Format:
    """8-bit integers with one scale per output. Activations are not quantized."""

    kernel: MatmulKernel

    def specs(self, shape: Shape) -> Sequence[Spec]:
        return [self.kernel.packed_spec(shape[0], shape[1], _INT8), Spec(shape[:1], np.float32)]

    def pack(self, block: np.ndarray) -> Sequence[np.ndarray]:
        integers, scales = quantize_int8(block)
        return [self.kernel.pack(integers), scales]

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> Matrix:
        integers, scales = arrays
        return Int8Matrix(self.kernel.matrix(integers, shape, _INT8), scales)


@struct.dataclass
class Int8Matrix(CustomMatrix):
    integers: Matrix
    scales: Float[Array, "*layers out"]

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        return linear(x, self.integers, live=live, dtype=jnp.float32) * self.scales

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return take_rows(self.integers, ids) * self.scales[ids, None]

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, integers=at_layer(self.integers, layer), scales=self.scales[layer])


def quantize_int8(matrix: Float[np.ndarray, "out in"]) -> tuple[Int8[np.ndarray, "out in"], Float[np.ndarray, " out"]]:
    matrix = matrix.astype(np.float32)
    scales = np.maximum(np.abs(matrix).max(1) / 127, np.finfo(np.float32).tiny)
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales
