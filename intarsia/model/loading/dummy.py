"""Makes up weights, for trying a model's shape without its files."""

import zlib
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec

from intarsia.model.blocks.quantized import ORDER
from intarsia.model.loading.array_builders import full_on
from intarsia.model.loading.weight_files import Index
from intarsia.model.params import CheckpointTensor, Role, Tree, params_in
from intarsia.ops.dtypes import INT4
from intarsia.ops.quantization import INT4_MIDPOINT, QuantizedBlock

_DEVIATION = 0.02  # This keeps activations in their usual range.
_INT8_DEVIATION = 32
_CODE_DEVIATION = 2


class DummyReader:
    def __init__(self, params: Tree) -> None:
        norms = (param for param in params_in(params) if param.role is Role.NORM)
        self._norm_names = {name for param in norms for name, _ in param.named_tensors()}

    def __call__(self, name: str, shape: tuple[int, ...], index: Index) -> np.ndarray:
        shape = tuple(len(range(size)[wanted]) for size, wanted in zip(shape, index, strict=True))
        if name.endswith(ORDER):
            return np.arange(index[0].start, index[0].stop)
        if name in self._norm_names:
            return np.ones(shape, np.float32)
        start = zlib.crc32(f"{name}{index}".encode())
        return np.resize(np.roll(_noise(), start % len(_noise())), shape)

    def read_quantized(self, name: str, tensor: CheckpointTensor, outputs: range, inputs: range) -> QuantizedBlock:
        assert tensor.scheme
        scheme = tensor.scheme.for_inputs(len(inputs))
        codes = _codes(scheme.element)
        start = zlib.crc32(f"{name}{outputs}{inputs}".encode())
        by_group = len(outputs), len(inputs) // scheme.group_size
        return QuantizedBlock(
            scheme,
            np.resize(np.roll(codes, start % len(codes)), (len(outputs), len(inputs))),
            np.full(by_group, _DEVIATION / _CODE_DEVIATION, scheme.scale_dtype),
            np.full(by_group, scheme.midpoint, np.uint8) if scheme.has_zero_points else None,
            np.ones(len(outputs), np.float32) if scheme.has_output_scales else None,
        )


def random_matrix(specs: Sequence[Spec], name: str, device: Any) -> list[Array]:
    """Makes a matrix's arrays on an accelerator, since the host would take minutes over a large model."""
    values, *scales = specs
    seed = jax.device_put(np.uint32(zlib.crc32(name.encode())), device)
    same_scales = [full_on(device, spec, _DEVIATION / _INT8_DEVIATION) for spec in scales]
    return jax.block_until_ready([_normal(seed, values.shape, values.dtype), *same_scales])


@partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: Array, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    noise = jax.random.normal(jax.random.key(seed), shape, jnp.float32)
    if dtype == np.int8:
        return jnp.rint(noise * _INT8_DEVIATION).clip(-127, 127).astype(dtype)
    return (noise * _DEVIATION).astype(dtype)


@cache
def _codes(element: np.dtype) -> np.ndarray:
    values = _noise() * (_CODE_DEVIATION / _DEVIATION)
    if element == INT4:
        return np.rint(values + INT4_MIDPOINT).clip(0, 15).astype(np.uint8)
    return values.astype(element).view(np.uint8)


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).normal(0, _DEVIATION, 100_003).astype(np.float32)
