"""A small case on which any grouped matmul can be compared with `lax.ragged_dot`, wherever it runs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from intarsia.ops.experts.contract import ExpertKernel

TOLERANCE = 1e-3  # products of 16-bit numbers are exact in float32, so only the order of the sums differs
_GROUP_SIZES = (70, 0, 1, 130)
_PAIRS = 256


def largest_error(kernel: ExpertKernel, dtype: np.dtype) -> Float[Array, ""]:
    """For a kernel that takes plain arrays. To be run under `jit`; infinite if the kernel gave NaN."""
    experts = len(_GROUP_SIZES)
    group_sizes = jnp.array(_GROUP_SIZES, jnp.int32)
    live = sum(_GROUP_SIZES)
    x = jax.random.normal(jax.random.key(0), (_PAIRS, 320), dtype).at[live:].set(jnp.nan)
    stack = jax.random.normal(jax.random.key(1), (2 * experts, 192, 320), dtype) / 16
    ours = kernel.multiply(x, stack, jnp.int32(experts), group_sizes)[:live]
    second_layer = stack[experts:].swapaxes(1, 2).astype(jnp.float32)
    expected = lax.ragged_dot(x[:live].astype(jnp.float32), second_layer, group_sizes, lax.Precision.HIGHEST)
    return jnp.nan_to_num(jnp.abs(ours - expected), nan=jnp.inf).max()
