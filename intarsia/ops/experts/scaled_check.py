"""A small case on which a GPU's kernel for quantized weights can be compared with NumPy, wherever it runs."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from intarsia.ops.experts.contract import ExpertKernel
from intarsia.ops.matmul.scaled import ScaledFormat
from intarsia.ops.quantization import QuantizedBlock, Scheme

TOLERANCE = 1e-4  # of the largest result; the scales are powers of two, so only the order of the sums differs
_CASES = (((70, 0, 130), 256), ((3, 0, 18), 32))  # group sizes and the count of pairs, as in a prefill and a decode
_OUTPUTS = 256
_GROUPS = 4
_MAX_GROUP_SIZE = 256


def largest_error(kernel: ExpertKernel, dtype: np.dtype, scheme: Scheme) -> Float[Array, ""]:
    """To be run under `jit`; infinite if the kernel gave NaN."""
    scheme = scheme.for_inputs(_MAX_GROUP_SIZE)
    random = np.random.default_rng(0)
    blocks = [random_block(random, scheme, _OUTPUTS, _GROUPS * scheme.group_size) for _ in range(4)]
    weight_format = ScaledFormat(scheme, on_cpu=False, kernel=None)
    arrays = [jnp.stack(one) for one in zip(*map(weight_format.pack, blocks), strict=True)]
    stack = weight_format.leaf(arrays, blocks[0].shape)

    errors = []
    for sizes, pairs in _CASES:
        live = sum(sizes)
        x = random.normal(size=(pairs, blocks[0].shape[1])).astype(dtype)
        x[live:] = np.nan
        groups = np.split(x[:live].astype(np.float32), np.cumsum(sizes)[:-1])
        expected = np.concatenate([own @ block.widened().T for own, block in zip(groups, blocks[1:], strict=True)])
        ours = kernel.multiply(jnp.asarray(x), stack, jnp.int32(1), jnp.array(sizes, jnp.int32))[:live]
        errors.append(jnp.nan_to_num(jnp.abs(ours - expected), nan=jnp.inf).max() / np.abs(expected).max())
    return jnp.stack(errors).max()


def random_block(random: np.random.Generator, scheme: Scheme, outputs: int, inputs: int) -> QuantizedBlock:
    """Of every finite code."""
    codes = np.arange(2**scheme.bits, dtype=np.uint8)
    finite = codes[np.isfinite(codes.view(scheme.element).astype(np.float32))]
    by_group = outputs, inputs // scheme.group_size
    scales = (2.0 ** random.integers(-9, -5, by_group)).astype(scheme.scale_dtype)
    zero_points = random.integers(0, 16, by_group, np.uint8) if scheme.has_zero_points else None
    return QuantizedBlock(scheme, random.choice(finite, (outputs, inputs)), scales, zero_points)
