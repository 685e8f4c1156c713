"""Streams weights to the device a piece at a time, fusing and packing them on the way."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from tqdm.auto import tqdm

from intarsia.model.sharding import SHARDED, whole_spec
from intarsia.model.tensor_reader import ReadTensor
from intarsia.model.weights import Part, Source
from intarsia.ops.backend import Backend
from intarsia.ops.int8 import Int8Matrix, quantized

_PIECE_ROWS = 8192


def load_weights(tree: Any, read: ReadTensor, backend: Backend, dtype: np.dtype, mesh: Mesh, progress: bool) -> Any:
    """This host's shards of a tree of `Source`s. Matrices get `dtype` and the back end's layout, vectors float32."""
    shards = [shard for shard, device in enumerate(mesh.devices.flat) if device in mesh.local_devices]
    devices = [mesh.devices.flat[shard] for shard in shards]
    total = len(devices) * sum(math.prod(source.shape) * (source.layers or 1) for source in jax.tree.leaves(tree))
    assemble = assemble_on_host if backend.on_cpu else assemble_on_device

    def pieces(source: Source, shard: int, scales: list[np.ndarray]) -> Iterator[np.ndarray]:
        for piece in _read_pieces(source, shard, read):
            bar.update(piece.size)
            if source.is_int8:
                piece, scale = quantized(piece)
                scales.append(scale[None] if source.layers else scale)
            if piece.ndim == 2:
                piece = backend.pack(piece.astype(_type(source, dtype), copy=False))
            yield piece[None] if source.layers else piece

    def joined(spec: jax.ShapeDtypeStruct, each: Iterable[Iterator[np.ndarray]]) -> Array:
        own, whole = list(map(partial(assemble, spec), each, devices)), whole_spec(spec, mesh, SHARDED)
        return jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, own)

    def load(source: Source) -> Any:
        scales: list[list[np.ndarray]] = [[] for _ in devices]
        stored = joined(_stored_spec(source, backend, dtype), map(partial(pieces, source), shards, scales))
        return _leaf(source, stored, source.is_int8 and joined(_scales_spec(source), map(iter, scales)), backend, dtype)

    with tqdm(total=total, desc="Loading weights", unit=" weights", unit_scale=True, disable=not progress) as bar:
        return jax.tree.map(load, tree)


def weight_specs(tree: Any, backend: Backend, dtype: np.dtype) -> Any:
    """The shapes and types of one shard of what `load_weights` gives."""
    return jax.tree.map(lambda s: _leaf(s, _stored_spec(s, backend, dtype), _scales_spec(s), backend, dtype), tree)


def read_dummy(name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> np.ndarray:
    """Stands in for a checkpoint, with values that keep activations in their usual range."""
    shape = tuple(len(range(size)[wanted]) for size, wanted in zip(shape, index, strict=True))
    if re.search(r"no?rm\d?\.weight|ln_q", name):
        return np.ones(shape, np.float32)
    start = zlib.crc32(f"{name}{index}".encode())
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


def _read_pieces(source: Source, shard: int, read: ReadTensor) -> Iterator[np.ndarray]:
    """A stacked leaf comes layer by layer, any other in blocks of rows."""

    def block(name: str, part: Part, offset: int, size: int) -> np.ndarray:
        start = min(part.start(shard) + offset, part.shape[part.axis] - 1)
        wanted = slice(start, min(start + size, part.shape[part.axis]))
        index = tuple(wanted if axis == part.axis else slice(None) for axis in range(len(part.shape)))
        found = read(name, part.shape[::-1], index[::-1]).T if part.transposed else read(name, part.shape, index)
        found = found.reshape(len(found), -1) if found.ndim > 2 else found
        # Only the vocabulary may not divide; no id names its padding, and its logits are cut off.
        return np.pad(found, [(0, size - len(found)), (0, 0)]) if found.shape[part.axis] < size else found

    if source.layers:
        for layer in range(source.layers):
            blocks = [block(name.format(layer=layer), part, 0, part.size) for name, part in source.parts.items()]
            yield np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
    else:
        [(name, part)] = source.parts.items()
        for offset in range(0, part.size, _PIECE_ROWS):
            yield block(name, part, offset, min(_PIECE_ROWS, part.size - offset))


def _stored_spec(source: Source, backend: Backend, dtype: np.dtype) -> jax.ShapeDtypeStruct:
    stack = (source.layers,) if source.layers else ()
    if len(source.shape) == 1:
        return jax.ShapeDtypeStruct(stack + source.shape, np.float32)
    packed = backend.packed_spec(source.shape[0], source.shape[1], _type(source, dtype))
    return jax.ShapeDtypeStruct(stack + packed.shape, packed.dtype)


def _scales_spec(source: Source) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*filter(None, [source.layers]), source.shape[0]), np.float32)


def _type(source: Source, dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int8) if source.is_int8 else dtype


def _leaf(source: Source, stored: Any, scales: Any, backend: Backend, dtype: np.dtype) -> Any:
    if len(source.shape) == 1:
        return stored
    matrix = backend.matrix(stored, source.shape, _type(source, dtype), source.may_round)
    return Int8Matrix(matrix, scales) if source.is_int8 else matrix
