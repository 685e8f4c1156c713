"""Uploads a step's records as 32-bit words, and unpacks them on the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int


def ints(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, np.int32)


def words_of(count: int, record: np.dtype) -> Any:
    """Returns the shape in which records are uploaded."""
    return ints(count, record.itemsize // 4)


def zeros(specs: Any) -> Any:
    return jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), specs)


def unpack(words: Int[Array, "records fields"], record: np.dtype) -> dict[str, Array]:
    fields = {}
    for name, (dtype, offset, *_) in (record.fields or {}).items():
        columns = words[:, offset // 4 : (offset + dtype.itemsize) // 4]
        fields[name] = columns.view(dtype.base).reshape(-1, *dtype.shape)
    return fields
