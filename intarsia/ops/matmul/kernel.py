"""What a matmul kernel provides: a layout for weights, as a leaf that `linear` can multiply by. And XLA's own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import jax
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, Shaped

from intarsia.ops.dtypes import raw_bits
from intarsia.ops.matmul.linear import CustomMatrix, Matrix, linear


class MatmulKernel(ABC):
    name: ClassVar[str]

    @abstractmethod
    def packed_spec(self, outputs: int, inputs: int, dtype: np.dtype) -> jax.ShapeDtypeStruct: ...

    @abstractmethod
    def pack(self, matrix: Float[np.ndarray, "out in"]) -> np.ndarray:
        """Lays out a matrix. Blocks of a multiple of 256 outputs may be packed apart and joined on axis 0."""

    @abstractmethod
    def matrix(self, packed: Array, shape: tuple[int, ...], dtype: np.dtype, may_round: bool = False) -> Matrix:
        """The weight leaf for what `pack` gave, with or without a leading layer axis.

        With `may_round`, a product may round its float32 input to the weights' type, where that is faster.
        """


@dataclass(frozen=True)
class XlaMatmul(MatmulKernel):
    on_cpu: bool

    name = "xla"

    def packed_spec(self, outputs: int, inputs: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((outputs, inputs), raw_bits(dtype) if self.on_cpu else dtype)

    def pack(self, matrix: Float[np.ndarray, "out in"]) -> np.ndarray:
        return matrix.view(raw_bits(matrix.dtype)) if self.on_cpu else matrix

    def matrix(self, packed: Array, shape: tuple[int, ...], dtype: np.dtype, may_round: bool = False) -> Matrix:
        return BitsMatrix(packed, dtype) if self.on_cpu else packed


@struct.dataclass
class BitsMatrix(CustomMatrix):
    """A matrix held as `raw_bits`, so that one layer is widened at a time."""

    bits: Shaped[Array, "*layers out in"]
    dtype: np.dtype = struct.field(pytree_node=False)

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        return linear(x, self.bits.view(self.dtype))

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        return self.bits[ids].view(self.dtype)

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, bits=self.bits[layer])
