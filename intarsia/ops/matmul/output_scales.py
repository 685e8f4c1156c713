"""Holds a quantized matrix that has a further scale for each output, as NVFP4 has.

Kernels multiply by the matrix without those scales, and XLA applies them to the product. No NVFP4 weight is then
rounded, since a code times its group's scale is exact in 16 bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Float, Int

from intarsia.ops.matmul.formats import Int8Matrix, Shape, WeightFormat
from intarsia.ops.matmul.linear import CustomMatrix, Matrix, at_layer, linear
from intarsia.ops.quantization import QuantizedBlock


@dataclass(frozen=True)
class OutputScaledFormat:
    unscaled: WeightFormat

    def specs(self, shape: Shape) -> Sequence[Spec]:
        return [*self.unscaled.specs(shape), Spec(shape[:1], np.float32)]

    def pack(self, block: QuantizedBlock) -> Sequence[np.ndarray]:
        assert block.output_scales is not None
        return [*self.unscaled.pack(block), block.output_scales]

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> "OutputScaledMatrix":
        *unscaled, scales = arrays
        return OutputScaledMatrix(self.unscaled.leaf(unscaled, shape), scales)


@struct.dataclass
class OutputScaledMatrix(CustomMatrix):
    unscaled: Matrix
    scales: Float[Array, "*layers out"]

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        return linear(x, self.unscaled, live=live, dtype=jnp.float32) * self.scales

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, unscaled=at_layer(self.unscaled, layer), scales=self.scales[layer])


def without_output_scales(stack: Matrix) -> Matrix:
    """Returns the part of a stack that a grouped kernel multiplies by."""
    if isinstance(stack, Int8Matrix):
        return stack.integers
    if isinstance(stack, OutputScaledMatrix):
        return stack.unscaled
    return stack
