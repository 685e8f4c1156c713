"""Compares a kernel for quantized weights with NumPy on a small case, wherever it runs."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.matmul.kernel import XlaMatmul
from intarsia.ops.matmul.linear import linear
from intarsia.ops.matmul.scaled import MAX_KERNEL_TOKENS
from intarsia.ops.quantization import QuantizedBlock, Scheme
from intarsia.ops.registry import with_scaled_kernel

# This is a share of the largest result. The scales are powers of two, so only the order of the sums differs.
TOLERANCE = 1e-4
# These are the group sizes and the count of pairs in a long prefill, a short one and a decode. Each has tiles of its
# own.
_EXPERT_CASES = (((203, 0, 140), 384), ((70, 0, 130), 256), ((3, 0, 18), 32))
# A dense layer gets the same three kinds of step, of which the first widens its matrix.
_DENSE_TOKENS = (MAX_KERNEL_TOKENS + 16, 96, 16)
_OUTPUTS = 256
_GROUPS = 4
_MAX_GROUP_SIZE = 256


def largest_error(kernel: ExpertKernel, dtype: np.dtype, scheme: Scheme, has_experts: bool = True) -> Float[Array, ""]:
    """Checks a dense layer, and experts if asked. Run it under `jit`; the error is infinite if the kernel gave NaN."""
    scheme = replace(scheme.for_inputs(_MAX_GROUP_SIZE), has_output_scales=False)  # No kernel sees those scales.
    random = np.random.default_rng(0)
    blocks = [random_block(random, scheme, _OUTPUTS, _GROUPS * scheme.group_size) for _ in range(4)]
    weight_format = with_scaled_kernel(XlaMatmul(on_cpu=False, scaled_kernel=kernel), kernel).scaled_format(scheme)
    arrays = [jnp.stack(one) for one in zip(*map(weight_format.pack, blocks), strict=True)]
    stack = weight_format.leaf(arrays, blocks[0].shape)

    errors = []
    for tokens in _DENSE_TOKENS:
        x = random.normal(size=(tokens, blocks[0].shape[1])).astype(dtype)
        ours = linear(jnp.asarray(x), stack.at_layer(jnp.int32(2)), dtype=jnp.float32)
        errors.append(_relative_error(ours, x.astype(np.float32) @ blocks[2].widened().T))
    for sizes, pairs in _EXPERT_CASES if has_experts else ():
        live = sum(sizes)
        x = random.normal(size=(pairs, blocks[0].shape[1])).astype(dtype)
        x[live:] = np.nan
        groups = np.split(x[:live].astype(np.float32), np.cumsum(sizes)[:-1])
        expected = np.concatenate([own @ block.widened().T for own, block in zip(groups, blocks[1:], strict=True)])
        ours = kernel.multiply(jnp.asarray(x), stack, jnp.int32(1), jnp.array(sizes, jnp.int32))[:live]
        errors.append(_relative_error(ours, expected))
    return jnp.stack(errors).max()


def _relative_error(ours: Float[Array, "n out"], expected: Float[np.ndarray, "n out"]) -> Float[Array, ""]:
    return jnp.nan_to_num(jnp.abs(ours - expected), nan=jnp.inf).max() / np.abs(expected).max()


def random_block(random: np.random.Generator, scheme: Scheme, outputs: int, inputs: int) -> QuantizedBlock:
    """Returns a block whose codes are drawn from all the finite ones."""
    codes = np.arange(2**scheme.bits, dtype=np.uint8)
    finite = codes[np.isfinite(codes.view(scheme.element).astype(np.float32))]
    by_group = outputs, inputs // scheme.group_size
    scales = (2.0 ** random.integers(-9, -5, by_group)).astype(scheme.scale_dtype)
    zero_points = random.integers(0, 16, by_group, np.uint8) if scheme.has_zero_points else None
    output_scales = random.uniform(0.5, 2, outputs).astype(np.float32) if scheme.has_output_scales else None
    return QuantizedBlock(scheme, random.choice(finite, (outputs, inputs)), scales, zero_points, output_scales)
