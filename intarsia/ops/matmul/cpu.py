"""Calls the native CPU kernels of ops/cpu/matmul.h and scaled_matmul.h through `jax.ffi`."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jaxtyping import Float, Int, UInt8

from intarsia.ops.cpu.library import Library
from intarsia.ops.dtypes import cpu_type_code
from intarsia.ops.matmul.formats import Shape, WeightFormat, quantize_int8
from intarsia.ops.matmul.kernel import MatmulKernel
from intarsia.ops.matmul.linear import CustomMatrix
from intarsia.ops.quantization import QuantizedBlock, Scheme

_MAX_GROUP_SIZE = 512  # A whole group is unpacked at once, and must stay in the cache.


class NativeMatrix(CustomMatrix):
    layer: Int[Array, ""] | None  # The kernel gets all layers, and finds this one itself.

    @abstractmethod
    def multiply_groups(self, x: Float[Array, "tokens in"], first: Any, group_sizes: Any) -> Float[Array, "tokens out"]:
        """Multiplies group g by matrix `first + g`. Tokens that are in no group get zeros."""

    @abstractmethod
    def build_ahead(self) -> None:
        """Begins to build the matrix's kernel, and does not wait."""

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        layer = np.int32(0) if self.layer is None else self.layer
        return self.multiply_groups(x, layer, np.int32(len(x)) if live is None else live)


@dataclass(frozen=True)
class PanelFormat:
    """Holds panels of a few outputs, as ops/cpu/panels.h lays them out.

    What a panel seldom needs is in a side array.
    """

    library: Library
    dtype: np.dtype
    may_round: bool

    def specs(self, shape: Shape) -> Sequence[Spec]:
        panels = -(-shape[0] // self.library.panel_width)
        return [Spec((panels, size), np.uint8) for size in self.library.panel_bytes(self.dtype, shape[1])]

    def pack(self, block: np.ndarray) -> Sequence[np.ndarray]:
        panels, sides = (np.zeros(spec.shape, np.uint8) for spec in self.specs(block.shape))
        if self.dtype == np.int8:
            block, scales = quantize_int8(block)
            sides.view(np.float32).ravel()[: len(scales)] = scales
        self.library.pack(np.ascontiguousarray(block, self.dtype), panels, sides)
        return panels, sides

    def unpack(self, arrays: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
        matrix = np.empty(shape, np.float32)
        self.library.unpack(self.dtype, arrays[0], arrays[1], matrix)
        return matrix

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> "PackedMatrix":
        panels, sides = arrays
        return PackedMatrix(panels, sides, None, shape, self)


@struct.dataclass
class PackedMatrix(NativeMatrix):
    panels: UInt8[Array, "*layers panels panel_bytes"]
    sides: UInt8[Array, "*layers panels side_bytes"]
    layer: Int[Array, ""] | None
    shape: Shape = struct.field(pytree_node=False)
    format: PanelFormat = struct.field(pytree_node=False)

    def multiply_groups(self, x: Float[Array, "tokens in"], first: Any, group_sizes: Any) -> Float[Array, "tokens out"]:
        target = self.format.library.target("matmul", self.format.dtype)
        kernel = jax.ffi.ffi_call(target, Spec((len(x), self.shape[0]), jnp.float32))
        return kernel(x, self.panels, self.sides, first, group_sizes, may_round=self.format.may_round)

    def build_ahead(self) -> None:
        self.format.library.build_ahead("matmul", self.format.dtype)

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        rows = self.take_as_float32(ids)
        return rows if self.format.dtype == np.int8 else rows.astype(self.format.dtype)

    def take_as_float32(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        target = self.format.library.target("take", self.format.dtype)
        kernel = jax.ffi.ffi_call(target, Spec((len(ids), self.shape[1]), jnp.float32))
        return kernel(ids.astype(jnp.int32), self.panels, self.sides, outputs=np.int32(self.shape[0]))

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, layer=layer)


@dataclass(frozen=True)
class ScaledPanelFormat:
    """Holds a quantized matrix in panels, as ops/cpu/scaled_panels.h lays them out."""

    library: Library
    scheme: Scheme
    may_round: bool

    def specs(self, shape: Shape) -> Sequence[Spec]:
        outputs, inputs = shape
        width = self.library.panel_width
        return [Spec((-(-outputs // width), width * self.scheme.bytes_per_output(inputs)), np.uint8)]

    def pack(self, block: QuantizedBlock) -> Sequence[np.ndarray]:
        [spec] = self.specs(block.shape)
        panels = np.empty(spec.shape, np.uint8)
        self.library.pack_scaled(block.regrouped(self.scheme.group_size), panels)
        return [panels]

    def leaf(self, arrays: Sequence[Any], shape: Shape) -> "ScaledPanelMatrix":
        return ScaledPanelMatrix(arrays[0], None, shape, self)


@struct.dataclass
class ScaledPanelMatrix(NativeMatrix):
    panels: UInt8[Array, "*layers panels panel_bytes"]
    layer: Int[Array, ""] | None
    shape: Shape = struct.field(pytree_node=False)
    format: ScaledPanelFormat = struct.field(pytree_node=False)

    def multiply_groups(self, x: Float[Array, "tokens in"], first: Any, group_sizes: Any) -> Float[Array, "tokens out"]:
        scheme = self.format.scheme
        result = Spec((len(x), self.shape[0]), jnp.float32)
        return jax.ffi.ffi_call(self.format.library.target("scaled_matmul", scheme.element), result)(
            x,
            self.panels,
            first,
            group_sizes,
            group_size=np.int32(scheme.group_size),
            scale_type=cpu_type_code(scheme.scale_dtype),
            has_zero_points=scheme.has_zero_points,
            has_output_scales=scheme.has_output_scales,
            may_round=self.format.may_round,
        )

    def build_ahead(self) -> None:
        self.format.library.build_ahead("scaled_matmul", self.format.scheme.element)

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, layer=layer)


@dataclass(frozen=True)
class CpuMatmul(MatmulKernel):
    library: Library

    name = "cpu"

    @property
    def has_bfloat16_dots(self) -> bool:
        return self.library.has_bfloat16_dots

    def format(self, dtype: np.dtype, may_round: bool = False) -> WeightFormat:
        return PanelFormat(self.library, dtype, may_round)

    def scaled_format(self, scheme: Scheme, may_round: bool = False) -> WeightFormat:
        group_size = max(size for size in range(2, _MAX_GROUP_SIZE + 1, 2) if scheme.group_size % size == 0)
        return ScaledPanelFormat(self.library, replace(scheme, group_size=group_size), may_round)
