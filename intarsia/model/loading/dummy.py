"""Made-up weights, for trying a model's shape without its files."""

import zlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec

from intarsia.model.loading.weight_files import Index
from intarsia.model.params import Role, Tree, params_in

_DEVIATION = 0.02  # keeps activations in their usual range
_INT8_DEVIATION = 32


class DummyReader:
    def __init__(self, params: Tree) -> None:
        norms = (param for param in params_in(params) if param.role is Role.NORM)
        self._norm_names = {name for param in norms for name, _ in param.named_tensors()}

    def __call__(self, name: str, shape: tuple[int, ...], index: Index) -> np.ndarray:
        shape = tuple(len(range(size)[wanted]) for size, wanted in zip(shape, index, strict=True))
        if name in self._norm_names:
            return np.ones(shape, np.float32)
        start = zlib.crc32(f"{name}{index}".encode())
        return np.resize(np.roll(_noise(), start % len(_noise())), shape)


def random_matrix(specs: Sequence[Spec], name: str, device: Any) -> list[Array]:
    """The arrays of a matrix, made on an accelerator. The host would take minutes over a large model."""
    values, *scales = specs
    seed = jax.device_put(np.uint32(zlib.crc32(name.encode())), device)
    same_scales = [jnp.full(spec.shape, _DEVIATION / _INT8_DEVIATION, spec.dtype, device=device) for spec in scales]
    return [_normal(seed, values.shape, values.dtype), *same_scales]


@partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    noise = jax.random.normal(jax.random.key(seed), shape, jnp.float32)
    if dtype == np.int8:
        return jnp.rint(noise * _INT8_DEVIATION).clip(-127, 127).astype(dtype)
    return (noise * _DEVIATION).astype(dtype)


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).normal(0, _DEVIATION, 100_003).astype(np.float32)
