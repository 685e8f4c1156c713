"""The native CPU kernel of ops/cpu/matmul.h, called through `jax.ffi`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from intarsia.ops.cpu.build import Library
from intarsia.ops.dtypes import cpu_type_code
from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.matmul.cpu import PackedMatrix
from intarsia.ops.matmul.linear import Matrix


@dataclass(frozen=True)
class CpuExperts(ExpertKernel):
    library: Library

    name = "cpu"

    def multiply(self, x: Array, stack: Matrix, first: Array, group_sizes: Array) -> Array:
        assert isinstance(stack, PackedMatrix)
        result = jax.ShapeDtypeStruct((len(x), stack.shape[0]), jnp.float32)
        kernel = jax.ffi.ffi_call(self.library.target("matmul"), result)
        type_code = cpu_type_code(stack.dtype)
        return kernel(stack.padded(x), stack.panels, first, group_sizes, type=type_code, may_round=stack.may_round)
