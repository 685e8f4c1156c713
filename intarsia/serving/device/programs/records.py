"""The device's view of a step's records."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int


def zeros(specs: Any) -> Any:
    return jax.tree.map(lambda spec: jnp.zeros(spec.shape, spec.dtype), specs)


def unpack(words: Int[Array, "records fields"], record: np.dtype) -> dict[str, Array]:
    fields = {}
    for name, (kind, offset, *_) in (record.fields or {}).items():
        fields[name] = words[:, offset // 4 : (offset + kind.itemsize) // 4].view(kind.base).reshape(-1, *kind.shape)
    return fields
