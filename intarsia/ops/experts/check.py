"""A small case on which any grouped matmul can be compared with `lax.ragged_dot`, wherever it runs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from intarsia.ops.experts.contract import ExpertKernel

TOLERANCE = 1e-3  # products of 16-bit numbers are exact in float32, so only the order of the sums differs
# Group sizes and the count of pairs, as in a prefill and in a decode. A kernel may have other tiles for each.
_CASES = (((70, 0, 1, 130), 256), ((3, 0, 1, 18), 32))
_OUTPUTS = 192
_INPUTS = 320


def largest_error(kernel: ExpertKernel, dtype: np.dtype, is_int8: bool = False) -> Float[Array, ""]:
    """For a kernel that takes plain arrays. To be run under `jit`; infinite if the kernel gave NaN."""
    return jnp.stack([_error(kernel, dtype, is_int8, *case) for case in _CASES]).max()


def _error(kernel: ExpertKernel, dtype: np.dtype, is_int8: bool, sizes: tuple[int, ...], pairs: int) -> Array:
    experts = len(sizes)
    group_sizes = jnp.array(sizes, jnp.int32)
    live = sum(sizes)
    x = jax.random.normal(jax.random.key(0), (pairs, _INPUTS), dtype).at[live:].set(jnp.nan) / 512
    stack = jax.random.normal(jax.random.key(1), (2 * experts, _OUTPUTS, _INPUTS), dtype) * 32
    if is_int8:
        stack = stack.clip(-127, 127).astype(jnp.int8)
    ours = kernel.multiply(x, stack, jnp.int32(experts), group_sizes)[:live]
    second_layer = stack[experts:].swapaxes(1, 2).astype(jnp.float32)
    expected = lax.ragged_dot(x[:live].astype(jnp.float32), second_layer, group_sizes, lax.Precision.HIGHEST)
    return jnp.nan_to_num(jnp.abs(ours - expected), nan=jnp.inf).max()
