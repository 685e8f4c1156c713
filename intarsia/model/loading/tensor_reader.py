"""Reads a checkpoint's tensors under one set of names, whichever way they were saved."""

import copy
from collections.abc import Callable, Container, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from intarsia.model.blocks.quantized import ORDER
from intarsia.model.loading.fused_experts import (
    find_among_experts,
    find_in_gate_up,
    with_experts_apart,
    with_experts_upright,
)
from intarsia.model.loading.quantized.layouts import open_quantized
from intarsia.model.loading.quantized.tensor import QuantizedTensor
from intarsia.model.loading.tensor_names import find_name, our_name
from intarsia.model.loading.weight_files import Index, OpenTensor, StoredTensor, check_float
from intarsia.model.params import CheckpointTensor
from intarsia.model.quantization import Quantization
from intarsia.ops.quantization import QuantizedBlock, Scheme

_ROWS_COMPARED_AT_ONCE = 4096

# This takes a tensor's name, its expected shape and the stretch wanted of each axis, and returns that block.
ReadTensor = Callable[[str, tuple[int, ...], Index], np.ndarray]
_Find = Callable[[str], StoredTensor | None]
_Tensor = TypeVar("_Tensor", bound=StoredTensor | QuantizedTensor)


class TensorReader:
    """A `ReadTensor` over a checkpoint's files. It gives a quantized matrix widened, and as (outputs, inputs)."""

    def __init__(self, place: str, tensors: Mapping[str, OpenTensor], quantization: Quantization | None = None) -> None:
        self._place = place
        self._tensors = with_experts_upright(
            with_experts_apart({our_name(name): tensor for name, tensor in tensors.items()})
        )
        self._quantization = quantization
        self._replaced: set[str] = set()
        self.on_read: Callable[[str], None] = lambda name: None

    @property
    def names(self) -> Container[str]:
        return self._tensors.keys()

    def __call__(self, name: str, shape: tuple[int, ...], index: Index) -> np.ndarray:
        self.on_read(name)
        if name.endswith(ORDER):
            return self._open_quantized(name.removesuffix(ORDER)).order()[index]
        tensor = self._open(name)
        if tensor.shape == () and shape == (1,):  # Blocks declare a scalar as a vector of one.
            return tensor.read(()).reshape(shape)
        if tensor.shape == (1, *shape) and len(shape) == 1:  # ERNIE stores a vector as a matrix of one row.
            return tensor.read((slice(None), *index))[0]
        return _checked_shape(name, tensor, shape).read(index)

    def with_replaced(self, tensors: Mapping[str, OpenTensor]) -> "TensorReader":
        """Returns a reader in which these plain tensors take the place of the stored ones, quantized or not."""
        reader = copy.copy(self)
        reader._tensors = {**self._tensors, **tensors}
        reader._replaced = {*self._replaced, *tensors}
        return reader

    def has(self, name: str) -> bool:
        return self._open_if_there(name) is not None

    def as_stored(self, name: str) -> StoredTensor:
        """Opens a tensor of any type, such as a table of ids."""
        return self._tensors[name]()

    def scheme_of(self, name: str) -> Scheme | None:
        tensor = self._open(name) if self._quantization else None
        return tensor.scheme if isinstance(tensor, QuantizedTensor) else None

    def read_quantized(self, name: str, tensor: CheckpointTensor, outputs: range, inputs: range) -> QuantizedBlock:
        return _checked_shape(name, self._open_quantized(name), tensor.shape).block(outputs, inputs)

    def parts_of(self, name: str) -> dict[str, StoredTensor]:
        """Returns the stored tensors that a quantized one is read from."""
        parts = {}

        def find(name: str) -> StoredTensor | None:
            if tensor := self._find(name):
                parts[name] = tensor
            return tensor

        self._open(name, find)
        return parts

    def tie(self, embedding_name: str, head_name: str) -> bool:
        """Ties the head to the embedding, as a config asks. Returns False if the files hold two different matrices.

        As in transformers, either may stand for both, and the stored head wins over the config.
        """
        if head_name not in self._tensors:
            return True
        if not find_name(embedding_name, self._tensors):
            self._tensors[embedding_name] = self._tensors[head_name]
            return True
        head = self._open(head_name)
        embedding = self._open(embedding_name)
        if head.shape != embedding.shape:
            return False
        rows = head.shape[0]
        for start in range(0, rows, _ROWS_COMPARED_AT_ONCE):
            block = (slice(start, min(start + _ROWS_COMPARED_AT_ONCE, rows)),)
            if not _are_equal(head.read(block), embedding.read(block)):
                return False
        return True

    def _open(self, name: str, find: _Find | None = None) -> StoredTensor | QuantizedTensor:
        tensor = self._open_if_there(name, find)
        if tensor is None:
            raise ValueError(f"The weights of {self._place} lack the tensor {name}.")
        return tensor

    def _open_if_there(self, name: str, find: _Find | None = None) -> StoredTensor | QuantizedTensor | None:
        if name in self._replaced:
            return self._tensors[name]()
        find_exactly = find or self._find

        def find_stored(name: str) -> StoredTensor | None:
            return find_exactly(name) or find_among_experts(name, find_exactly)

        def find_whole(name: str) -> StoredTensor | QuantizedTensor | None:
            if self._quantization and (tensor := open_quantized(self._quantization, name, find_stored)):
                return tensor
            stored = find_stored(name)
            return stored and check_float(name, stored)

        return find_whole(name) or find_in_gate_up(name, find_whole)

    def _open_quantized(self, name: str) -> QuantizedTensor:
        tensor = self._open(name)
        assert isinstance(tensor, QuantizedTensor)
        return tensor

    def _find(self, name: str) -> StoredTensor | None:
        found = find_name(name, self._tensors)
        return self._tensors[found]() if found else None


def watched(read: ReadTensor, on_read: Callable[[str], None]) -> ReadTensor:
    """Returns a reader of the same tensors that first tells `on_read` each name. `on_read` may raise."""
    if isinstance(read, TensorReader):
        reader = copy.copy(read)
        reader.on_read = on_read
        return reader

    def read_watched(name: str, shape: tuple[int, ...], index: Index) -> np.ndarray:
        on_read(name)
        return read(name, shape, index)

    return read_watched


def read_block(read: ReadTensor, name: str, tensor: CheckpointTensor, index: Index) -> np.ndarray:
    """Reads a block of a declared tensor, with its axes in the declared order. The index names them all."""
    if tensor.transposed and not (isinstance(read, TensorReader) and read.scheme_of(name)):
        return read(name, tensor.stored_shape, index[::-1]).T
    return read(name, tensor.shape, index)


def read_whole(read: ReadTensor, name: str, tensor: CheckpointTensor) -> np.ndarray:
    """Reads all of a declared tensor, in float32."""
    return read_block(read, name, tensor, (slice(None),) * len(tensor.shape)).astype(np.float32)


def _are_equal(first: Any, second: Any) -> bool:
    """Compares two blocks in float32. JAX arrays are compared on the devices of the first."""
    if isinstance(first, jax.Array):
        second = jax.device_put(second, first.sharding)
    return bool(jax.device_get((first.astype(np.float32) == second.astype(np.float32)).all()))


def _checked_shape(name: str, tensor: _Tensor, shape: tuple[int, ...]) -> _Tensor:
    if tensor.shape != shape:
        raise ValueError(f"{name} has the shape {tensor.shape}; the config says {shape}.")
    return tensor
