"""Element types as the kernels hold them."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

# By their place here, as ops/cpu/vectors.h numbers them.
_CPU_KERNEL_TYPES = ("float32", "float16", "bfloat16", "int8")


def raw_bits(dtype: np.dtype) -> np.dtype:
    """On a CPU, large 16-bit arrays are held as integers: XLA widens a whole float one to touch a part of it."""
    return np.dtype(f"uint{8 * dtype.itemsize}")


def cpu_type_code(dtype: np.dtype) -> np.int32:
    return np.int32(_CPU_KERNEL_TYPES.index(dtype.name))


def precision_for(dtype: DTypeLike) -> lax.Precision | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None
