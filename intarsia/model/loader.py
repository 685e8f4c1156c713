"""Streams weights to the device a piece at a time, fusing and packing them on the way."""

import math
import zlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from tqdm.auto import tqdm

from intarsia.model.checkpoint import ReadTensor
from intarsia.model.config import DecoderConfig
from intarsia.model.weights import Source, Weights, sources
from intarsia.ops.backend import Backend

_PIECE_ROWS = 8192


def load_weights(
    config: DecoderConfig, read: ReadTensor, backend: Backend, dtype: np.dtype, device: Any, progress: bool
) -> Weights[Any]:
    """Matrices get `dtype` and the back end's layout; vectors are small, and stay float32."""
    tree = sources(config)
    total = sum(math.prod(source.shape) * (source.layers or 1) for source in jax.tree.leaves(tree))
    assemble = assemble_on_host if device.platform == "cpu" else assemble_on_device

    def pieces(source: Source) -> Iterator[np.ndarray]:
        for piece in _read_pieces(source, read):
            bar.update(piece.size)
            piece = backend.pack(piece.astype(dtype, copy=False)) if piece.ndim == 2 else piece
            yield piece[None] if source.layers else piece

    def load(source: Source) -> Any:
        array = assemble(_stored_spec(source, backend, dtype), pieces(source), device)
        return _leaf(source, array, backend, dtype)

    with tqdm(total=total, desc="Loading weights", unit=" weights", unit_scale=True, disable=not progress) as bar:
        return jax.tree.map(load, tree)


def weight_specs(config: DecoderConfig, backend: Backend, dtype: np.dtype) -> Weights[Any]:
    """The shapes and types that `load_weights` gives."""
    return jax.tree.map(lambda s: _leaf(s, _stored_spec(s, backend, dtype), backend, dtype), sources(config))


def read_dummy(name: str, shape: tuple[int, ...], rows: slice) -> np.ndarray:
    """Stands in for a checkpoint, with values that keep activations in their usual range."""
    shape = (len(range(shape[0])[rows]), *shape[1:])
    if "norm" in name:
        return np.ones(shape, np.float32)
    start = zlib.crc32(f"{name}{rows}".encode())
    return np.resize(np.roll(_noise(), start % len(_noise())), shape)


def assemble_on_host(spec: jax.ShapeDtypeStruct, pieces: Iterator[np.ndarray], device: Any) -> Array:
    """Joins pieces in a buffer that JAX's CPU client adopts without a copy, because it is 64-byte aligned."""
    size = math.prod(spec.shape) * spec.dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    whole = raw[-raw.ctypes.data % 64 :][:size].view(spec.dtype).reshape(spec.shape)
    start = 0
    for piece in pieces:
        whole[start : start + len(piece)] = piece
        start += len(piece)
    return jax.device_put(whole, device, may_alias=True)


def assemble_on_device(spec: jax.ShapeDtypeStruct, pieces: Iterator[np.ndarray], device: Any) -> Array:
    """Joins pieces in place on the device, so that the host never holds more than one."""
    whole, start = jnp.zeros(spec.shape, spec.dtype, device=device), 0
    for piece in pieces:
        whole = _insert(whole, piece.astype(spec.dtype, copy=False), start).block_until_ready()
        start += len(piece)
    return whole


_insert = jax.jit(lambda whole, piece, at: lax.dynamic_update_slice_in_dim(whole, piece, at, 0), donate_argnums=0)


@cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.02, 100_003).astype(np.float32)


def _read_pieces(source: Source, read: ReadTensor) -> Iterator[np.ndarray]:
    """A stacked leaf comes layer by layer, any other in blocks of rows."""
    if source.layers:
        for layer in range(source.layers):
            parts = [read(name.format(layer=layer), shape, slice(None)) for name, shape in source.parts.items()]
            yield np.concatenate(parts) if len(parts) > 1 else parts[0]
    else:
        [(name, shape)] = source.parts.items()
        for start in range(0, shape[0], _PIECE_ROWS):
            yield read(name, shape, slice(start, min(start + _PIECE_ROWS, shape[0])))


def _stored_spec(source: Source, backend: Backend, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    stack = (source.layers,) if source.layers else ()
    if len(source.shape) == 1:
        return jax.ShapeDtypeStruct(stack + source.shape, np.float32)
    packed = backend.packed_spec(source.shape[0], source.shape[1], dtype)
    return jax.ShapeDtypeStruct(stack + packed.shape, packed.dtype)


def _leaf(source: Source, stored: Any, backend: Backend, dtype: np.dtype) -> Any:
    return stored if len(source.shape) == 1 else backend.matrix(stored, source.shape[0], dtype)
