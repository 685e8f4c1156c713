"""The native CPU kernel of ops/cpu/matmul.h, called through `jax.ffi`."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float, Int, Shaped

from intarsia.ops.cpu.build import Library
from intarsia.ops.dtypes import cpu_type_code, raw_bits
from intarsia.ops.matmul.kernel import MatmulKernel
from intarsia.ops.matmul.linear import CustomMatrix


@struct.dataclass
class PackedMatrix(CustomMatrix):
    """A matrix cut into panels of a few outputs, each of which the kernel reads from start to end."""

    panels: Shaped[Array, "*layers panels groups panel_width group"]
    layer: Int[Array, ""] | None  # the kernel gets all layers, and finds this one itself
    shape: tuple[int, ...] = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)
    target: str = struct.field(pytree_node=False)
    may_round: bool = struct.field(pytree_node=False)

    def multiply(self, x: Float[Array, "tokens in"], live: Array | None) -> Float[Array, "tokens out"]:
        kernel = jax.ffi.ffi_call(self.target, jax.ShapeDtypeStruct((len(x), self.shape[0]), jnp.float32))
        layer = np.int32(0) if self.layer is None else self.layer
        tokens = np.int32(len(x)) if live is None else live
        type_code = cpu_type_code(self.dtype)
        return kernel(self.padded(x), self.panels, layer, tokens, type=type_code, may_round=self.may_round)

    def padded(self, x: Float[Array, "tokens in"]) -> Array:
        """To whole groups of inputs."""
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % self.panels.shape[-1])])

    def take(self, ids: Int[Array, " tokens"]) -> Float[Array, "tokens in"]:
        panel, column = jnp.divmod(ids, self.panels.shape[-2])
        return self.panels[panel, :, column].reshape(len(ids), -1)[:, : self.shape[1]].view(self.dtype)

    def at_layer(self, layer: Int[Array, ""]) -> Self:
        return replace(self, layer=layer)


@dataclass(frozen=True)
class CpuMatmul(MatmulKernel):
    library: Library

    name = "cpu"

    def packed_spec(self, outputs: int, inputs: int, dtype: np.dtype) -> jax.ShapeDtypeStruct:
        width = self.library.panel_width
        group = 2 if dtype.name == "bfloat16" else 1  # the processor multiplies bfloat16 in pairs
        return jax.ShapeDtypeStruct((-(-outputs // width), -(-inputs // group), width, group), raw_bits(dtype))

    def pack(self, matrix: Float[np.ndarray, "out in"]) -> Shaped[np.ndarray, "panels groups panel_width group"]:
        panels, groups, width, group = self.packed_spec(len(matrix), matrix.shape[1], matrix.dtype).shape
        bits = matrix.view(raw_bits(matrix.dtype))
        if bits.shape != (panels * width, groups * group):
            bits = np.pad(bits, [(0, panels * width - len(bits)), (0, groups * group - bits.shape[1])])
        # A group moves as one word, which NumPy copies several times faster.
        words = np.ascontiguousarray(bits).view(f"u{bits.itemsize * group}").reshape(panels, width, groups)
        return words.transpose(0, 2, 1).copy()[..., None].view(bits.dtype)

    def matrix(self, packed: Array, shape: tuple[int, ...], dtype: np.dtype, may_round: bool = False) -> PackedMatrix:
        return PackedMatrix(packed, None, shape, dtype, self.library.target("matmul"), may_round)
