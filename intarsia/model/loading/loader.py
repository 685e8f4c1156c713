"""Streams weights to the devices a block at a time, fusing and packing them on the way.

Each device has a thread, which reads only that device's share.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Spec
from jax.sharding import Mesh, PartitionSpec

from intarsia.model.loading.array_builders import DeviceArrayBuilder, HostArrayBuilder
from intarsia.model.loading.dummy import DummyReader, random_matrix
from intarsia.model.loading.tensor_reader import ReadTensor, TensorReader, read_block
from intarsia.model.loading.weight_formats import Formats
from intarsia.model.params import CheckpointTensor, Param, Role, Tree
from intarsia.model.sharding import SHARDED, whole_spec
from intarsia.ops.quantization import QuantizedBlock
from intarsia.progress import progress_bar

OUTPUTS_PER_BLOCK = 8192


def weight_specs(params: Tree, formats: Formats, shards: int = 1) -> Tree:
    """Returns the shapes and types of one shard of what `load_weights` gives."""

    def leaf(param: Param) -> Any:
        return formats.for_param(param, shards).leaf(_array_specs(param, formats, shards), param.shape(shards))

    return jax.tree.map(leaf, params)


def load_weights(
    params: Tree,
    read: ReadTensor,
    formats: Formats,
    mesh: Mesh,
    partition: PartitionSpec = SHARDED,
    progress: bool = False,
    on_allocated: Callable[[], object] = lambda: None,
) -> Tree:
    """Loads this host's part of the weights. Unless `partition` is SHARDED, every device gets all of each.

    `on_allocated` is called once every array has its memory, before any is read. What others allocate on the devices
    from then on cannot leave holes between the weights.
    """
    shards = mesh.size if partition == SHARDED else 1
    shard_of = {device: index % shards for index, device in enumerate(mesh.devices.flat)}
    devices = mesh.local_devices
    declared, structure = jax.tree.flatten(params)
    is_abandoned = threading.Event()

    def allocate(param: Param, device: Any) -> _Shard:
        return _Shard(param, read, formats, shard_of[device], shards, device)

    def fill(shard: _Shard) -> None:
        for count in shard.fill():
            bar.update(count)
            if is_abandoned.is_set():
                return

    def leaf(param: Param, by_device: list[_Shard]) -> Any:
        arrays = []
        for spec, *own in zip(by_device[0].specs, *(shard.arrays for shard in by_device), strict=True):
            whole = whole_spec(spec, mesh, partition)
            arrays.append(jax.make_array_from_single_device_arrays(whole.shape, whole.sharding, own))
        return formats.for_param(param, shards).leaf(arrays, param.shape(shards))

    total = len(devices) * sum(param.size(shards) for param in declared)
    bar = progress_bar(total=total, desc="Loading weights", unit=" weights", unit_scale=True, is_wanted=progress)
    with bar, ThreadPoolExecutor(len(devices), "intarsia-weights") as pool:
        on_each_device: Any = pool.map if len(devices) > 1 else map
        try:
            by_param = [list(on_each_device(partial(allocate, param), devices)) for param in declared]
            on_allocated()
            # The devices take each weight together, so that a part of a file is read from disk once.
            for by_device in by_param:
                list(on_each_device(fill, by_device))
        finally:
            is_abandoned.set()  # After an error or Ctrl-C, the other threads stop at their next block.
    return jax.tree.unflatten(structure, map(leaf, declared, by_param))


class _Shard:
    """One device's arrays of one weight. They are allocated at once, and filled later."""

    def __init__(self, param: Param, read: ReadTensor, formats: Formats, shard: int, shards: int, device: Any) -> None:
        self.specs = _array_specs(param, formats, shards)
        self._param = param
        self._size = param.size(shards)
        self._format = formats.for_param(param, shards)
        self._blocks = _read_blocks(param, shard, shards, read)
        self._device = device
        self.arrays: list[Array] = []  # This is empty until the arrays have their values.
        self._builders: Sequence[HostArrayBuilder | DeviceArrayBuilder] = []
        if not _is_accelerator(device):
            self._builders = [HostArrayBuilder(spec) for spec in self.specs]
        elif isinstance(read, DummyReader) and param.role is Role.MATRIX and not param.scheme():
            # Shards that hold the same share get the same values.
            shares = [tensor.share(shard, shards) for tensor in param.tensors]
            self.arrays = random_matrix(self.specs, f"{next(param.names(shard, shards))}{shares}", device)
        else:
            self._builders = [DeviceArrayBuilder(spec, device) for spec in self.specs]

    def fill(self) -> Iterator[int]:
        """Reads and packs the weight, and yields the count of elements in each block."""
        if self.arrays:  # A dummy matrix has its values already.
            yield self._size
            return
        for block in self._blocks:
            _append(self._builders, self._param, self._format.pack(block))
            yield block.size
        self.arrays = [jax.device_put(one.finish(), self._device, may_alias=True) for one in self._builders]


def pack_on_host(param: Param, read: ReadTensor, formats: Formats, shards: int) -> list[np.ndarray]:
    """Reads and packs one weight on the host, and returns its arrays with the shards end to end."""
    specs = _array_specs(param, formats, shards)
    arrays = [HostArrayBuilder(Spec((shards * spec.shape[0], *spec.shape[1:]), spec.dtype)) for spec in specs]
    for shard in range(shards):
        for block in _read_blocks(param, shard, shards, read):
            _append(arrays, param, formats.for_param(param, shards).pack(block))
    return [array.whole for array in arrays]


def _append(builders: Sequence[Any], param: Param, packed: Sequence[np.ndarray]) -> None:
    for builder, array in zip(builders, packed, strict=True):
        builder.append(array[None] if param.layer_prefixes else array)


def _is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def _array_specs(param: Param, formats: Formats, shards: int) -> list[Spec]:
    layer_axis = (len(param.layer_prefixes) * param.shard_experts(shards),) if param.layer_prefixes else ()
    specs = formats.for_param(param, shards).specs(param.shape(shards))
    return [Spec(layer_axis + spec.shape, spec.dtype) for spec in specs]


def comes_in_blocks(param: Param) -> bool:
    """Returns True if the weight is read in blocks of `OUTPUTS_PER_BLOCK` outputs, and not a layer at a time."""
    return not param.layer_prefixes and len(param.tensors) == 1 and param.tensors[0].axis == 0


def _read_blocks(param: Param, shard: int, shards: int, read: ReadTensor) -> Iterator[np.ndarray | QuantizedBlock]:
    """Yields a stacked weight by layer, and a large single one, such as the embedding, in blocks of outputs."""
    first, *others = param.tensors
    if first.scheme:
        for names in param.names(shard, shards):
            tensors = zip(names, param.tensors, strict=True)
            yield QuantizedBlock.join([read_quantized_share(*one, shard, shards, read) for one in tensors])
        return
    if comes_in_blocks(param):
        share = first.share(shard, shards)
        for start in range(0, len(share), OUTPUTS_PER_BLOCK):
            yield read_share(first.name, first, share[start : start + OUTPUTS_PER_BLOCK], read)
        return
    for names in param.names(shard, shards):
        tensors = zip(names, param.tensors, strict=True)
        shares = [read_share(name, tensor, tensor.share(shard, shards), read) for name, tensor in tensors]
        yield np.concatenate(shares) if others else shares[0]


def read_quantized_share(
    name: str, tensor: CheckpointTensor, shard: int, shards: int, read: ReadTensor
) -> QuantizedBlock:
    assert isinstance(read, TensorReader | DummyReader)
    outputs, inputs = map(range, tensor.shape)
    share = tensor.share(shard, shards)
    if tensor.axis == 1:
        return read.read_quantized(name, tensor, outputs, share)
    stored = outputs[share.start : share.stop] or outputs[-1:]  # A padded share may begin past the end.
    return read.read_quantized(name, tensor, stored, inputs).padded(len(share))


def read_share(name: str, tensor: CheckpointTensor, share: range, read: ReadTensor) -> np.ndarray:
    """Reads a share of a tensor as a vector, or as a matrix of (outputs, inputs)."""
    length = tensor.shape[tensor.axis]
    index = [slice(None)] * len(tensor.shape)
    # A padded share reaches past the end. It may even begin there, and the readers take no empty slice.
    index[tensor.axis] = slice(min(share.start, length - 1), min(share.stop, length))
    block = read_block(read, name, tensor, tuple(index))
    if block.shape[tensor.axis] < len(share):
        widths = [(0, len(share) - len(block)), *[(0, 0)] * (block.ndim - 1)]
        block = block.__array_namespace__().pad(block, widths)
    return block.reshape(len(block), -1) if block.ndim > 2 else block
