"""Runs the grouped matmul on a TPU, with JAX's megablox for plain weights and a kernel of ours for quantized ones."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm
from jaxtyping import Float

from intarsia.ops.experts import tpu_scaled
from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.experts.xla import XlaExperts
from intarsia.ops.matmul.linear import Matrix
from intarsia.ops.matmul.output_scales import without_output_scales
from intarsia.ops.matmul.tpu import AlignedMatrix, WordMatrix
from intarsia.ops.tpu_layout import even_block

_TILE_PAIRS = 128
_MAX_BLOCK = 1024  # This holds for inputs and for outputs. Two such blocks of weights take 4 MiB in bfloat16.


@dataclass(frozen=True)
class TpuExperts(ExpertKernel):
    """Takes the formats of `TpuMatmul`."""

    on_cpu: bool
    interpreter: Any = True  # This is as in `TpuAttention`.

    name = "pallas-tpu"

    def takes(self, stack: Matrix, dtype: np.dtype) -> bool:
        return isinstance(without_output_scales(stack), AlignedMatrix | WordMatrix)

    def multiply(self, x: Array, stack: Matrix, first: Array, group_sizes: Array) -> Array:
        if not isinstance(stack, AlignedMatrix | WordMatrix):
            return XlaExperts().multiply(x, stack, first, group_sizes)
        if x.dtype == jnp.float16:  # A TPU's kernels cannot load float16.
            x = x.astype(jnp.float32)
        # If every pair is padding, the first is multiplied all the same, so that no kernel gets an empty grid.
        group_sizes += (jnp.arange(len(group_sizes)) == 0) & (group_sizes.sum() == 0)
        if isinstance(stack, WordMatrix):
            y = tpu_scaled.multiply(x, stack.codes, stack.factors, stack.scheme, first, group_sizes, self._interpret)
        elif stack.values.dtype == jnp.int8:
            y = tpu_scaled.multiply(x, stack.values, None, None, first, group_sizes, self._interpret)
        else:
            y = self.multiply_plain(x, stack, first, group_sizes)
        return y[: len(x), : stack.shape[0]]

    def multiply_plain(
        self, x: Array, stack: AlignedMatrix, first: Array, group_sizes: Array
    ) -> Float[Array, "padded_pairs padded_out"]:
        """Multiplies by weights in bfloat16 or float32. Some group has a pair."""
        outputs, inputs = stack.padded_shape
        x = jnp.pad(x, [(0, -len(x) % _TILE_PAIRS), (0, inputs - x.shape[1])])
        tiling = _TILE_PAIRS, even_block(inputs, _MAX_BLOCK), even_block(outputs, _MAX_BLOCK)
        # megablox multiplies group g by matrix `g - group_offset`. So it plans for this layer's groups alone.
        with jax.default_matmul_precision("highest" if x.dtype == jnp.float32 else "default"):
            return gmm(
                x,
                stack.values,
                group_sizes,
                tiling=tiling,
                group_offset=-jnp.asarray(first),
                transpose_rhs=stack.has_inputs_last,
                interpret=self._interpret,
            )

    @property
    def _interpret(self) -> Any:
        return self.interpreter if self.on_cpu else False
