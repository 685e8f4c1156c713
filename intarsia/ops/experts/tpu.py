"""The grouped matmul on a TPU, by JAX's megablox."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm

from intarsia.ops.attention.contract import round_up
from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.matmul.formats import BitsMatrix
from intarsia.ops.matmul.linear import Matrix

_TILE_PAIRS = 128
_LANES = 128
_MAX_BLOCK = 1024  # of inputs and of outputs: two such blocks of weights take 4 MiB in bfloat16


@dataclass(frozen=True)
class TpuExperts(ExpertKernel):
    on_cpu: bool
    interpreter: Any = True  # as in `TpuAttention`

    name = "pallas-tpu"

    def multiply(self, x: Array, stack: Matrix, first: Array, group_sizes: Array) -> Array:
        if isinstance(stack, BitsMatrix):  # only when interpreted
            stack = stack.bits.view(stack.dtype)
        if not isinstance(stack, Array) or stack.dtype not in (jnp.bfloat16, jnp.float32):  # megablox takes no other
            return XlaExperts().multiply(x, stack, first, group_sizes)
        pairs = len(x)
        matrices, outputs, inputs = stack.shape
        # The other layers' experts get empty groups, which are never visited.
        all_sizes = lax.dynamic_update_slice_in_dim(jnp.zeros(matrices, jnp.int32), group_sizes, first, 0)
        x = jnp.pad(x, [(0, -pairs % _TILE_PAIRS), (0, 0)])
        tiling = _TILE_PAIRS, _block_size(inputs), _block_size(outputs)
        interpret = self.interpreter if self.on_cpu else False
        return gmm(x, stack, all_sizes, jnp.float32, tiling, transpose_rhs=True, interpret=interpret)[:pairs]


def _block_size(size: int) -> int:
    return min(round_up(size, _LANES), _MAX_BLOCK)
