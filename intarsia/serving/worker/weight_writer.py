"""Writes an update into the device's weights, with no second copy of them.

Blocks that are JAX arrays go from device to device, if the weight is a plain array. All others are packed on the host,
with no program to compile. A CPU's arrays are then changed where they lie, and an accelerator's are fetched, changed
and sent back, one at a time.
"""

import ctypes
from collections.abc import Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from intarsia.model.params import Tree, params_in
from intarsia.model.sharding import replicated
from intarsia.ops.matmul.formats import FilterFormat, PlainFormat, Unpacks, VectorFormat, WeightFormat
from intarsia.ops.quantization import QuantizedBlock
from intarsia.serving.worker import offload
from intarsia.serving.worker.served_model import ServedModel
from intarsia.serving.worker.weight_writes import ReplaceTower, Sections, Write, WriteBlock, declared_weights


class WeightWriter:
    """Applies the writes of one update.

    The device must be idle, and must take `weights` and `towers` anew after the last write.
    """

    def __init__(self, model: ServedModel, weights: Tree, towers: Mapping[str, Tree]) -> None:
        self.weights = weights
        self.towers = dict(towers)
        self._model = model
        self._open: _OpenOnHost | _OpenOnDevice | None = None

    def write(self, write: Write) -> None:
        if isinstance(write, WriteBlock):
            self._opened_for(write).write(write)
            return
        self._close()
        if isinstance(write, ReplaceTower):
            self._replace_tower(write)

    def _opened_for(self, write: WriteBlock) -> "_OpenOnHost | _OpenOnDevice":
        key = write.tower, write.param
        if self._open and self._open.key == key:
            weight_format = self._open.format
        else:
            self._close()
            params, formats, shards = declared_weights(self._model)[write.tower]
            weight_format = formats.for_param(params_in(params)[write.param], shards)
        is_plain = isinstance(weight_format, PlainFormat | VectorFormat)
        kind = _OpenOnDevice if is_plain and write.is_on_device else _OpenOnHost
        if not isinstance(self._open, kind):
            self._close()
            self._open = kind(self._model, self._tree_of(write.tower), *key)
        return self._open

    def _replace_tower(self, write: ReplaceTower) -> None:
        mesh = jax.tree.leaves(self.weights)[0].sharding.mesh
        if not offload.is_in_host_memory(mesh.local_devices[0]):
            for old in jax.tree.leaves(self.towers[write.name]):
                old.delete()  # The old weights go first, since the KV cache has taken all the memory that was left.
        self.towers[write.name] = replicated(write.weights, mesh)

    def _tree_of(self, tower: str | None) -> Tree:
        return self.weights if tower is None else self.towers[tower]

    def _close(self) -> None:
        if self._open is None:
            return
        tower, _ = self._open.key
        tree = self._open.close()
        self._open = None
        if tower is None:
            self.weights = tree
        else:
            self.towers[tower] = tree


class _OpenWeight:
    """One declared weight, and where its arrays are in the tree."""

    def __init__(self, model: ServedModel, tree: Tree, tower: str | None, index: int) -> None:
        self.key = tower, index
        declared, formats, self._shards = declared_weights(model)[tower]
        params = params_in(declared)
        self._param = params[index]
        self.format = formats.for_param(self._param, self._shards)

        self._leaves, self._structure = jax.tree.flatten(tree)
        by_param: Any = jax.tree.structure(declared)
        nodes = by_param.flatten_up_to(tree)
        first = len(jax.tree.leaves(nodes[:index]))
        self._own = range(first, first + len(jax.tree.leaves(nodes[index])))
        self._devices = list(self._leaves[first].sharding.mesh.devices.flat)

    def _block_for(self, device: Any, write: WriteBlock) -> Sections | QuantizedBlock | None:
        """Returns None if another shard has this expert."""
        return write.by_shard.get(self._devices.index(device) % self._shards)


class _OpenOnDevice(_OpenWeight):
    """A weight that is one plain array, which each device changes in place."""

    def __init__(self, model: ServedModel, tree: Tree, tower: str | None, index: int) -> None:
        super().__init__(model, tree, tower, index)
        [self._leaf] = self._own
        self._arrays = {shard.device: shard.data for shard in self._leaves[self._leaf].addressable_shards}

    def write(self, write: WriteBlock) -> None:
        sizes = [tensor.shard_shape(self._shards)[0] for tensor in self._param.tensors]
        for device in self._arrays:
            sections = self._block_for(device, write)
            if sections is None:
                continue
            assert isinstance(sections, list)
            for first_output, section in zip(accumulate(sizes, initial=write.first_output), sections, strict=False):
                if section is not None:
                    values, at = jax.device_put((section, self._corner(write.place, first_output)), device)
                    self._arrays[device] = _insert(self._arrays[device], values, at, self.format)
        jax.block_until_ready(list(self._arrays.values()))  # Otherwise blocks would pile up on the devices.

    def close(self) -> Tree:
        """Returns the tree that has the new values."""
        old = self._leaves[self._leaf]
        shards = list(self._arrays.values())
        self._leaves[self._leaf] = jax.make_array_from_single_device_arrays(old.shape, old.sharding, shards)
        return jax.tree.unflatten(self._structure, self._leaves)

    def _corner(self, place: int, first_output: int) -> np.ndarray:
        """Returns the index in a shard's array at which a section begins."""
        corner = [first_output] + [0] * (len(self._param.shape(self._shards)) - 1)
        if isinstance(self.format, FilterFormat):
            corner.reverse()
        if self._param.layer_prefixes:
            corner.insert(0, place)
        return np.array(corner, np.int32)


@partial(jax.jit, static_argnames="weight_format", donate_argnames="whole")
def _insert(whole: Array, section: Array, corner: Array, weight_format: WeightFormat) -> Array:
    [packed] = weight_format.pack(section)
    return lax.dynamic_update_slice(whole, lax.broadcast_to_rank(packed, whole.ndim), list(corner))


class _OpenOnHost(_OpenWeight):
    """A weight of any format, whose arrays can be written on the host."""

    def __init__(self, model: ServedModel, tree: Tree, tower: str | None, index: int) -> None:
        super().__init__(model, tree, tower, index)
        # Each device's arrays of this weight are here.
        self._arrays: dict[Any, list[np.ndarray]] = {}
        for leaf in self._own:
            for shard in self._leaves[leaf].addressable_shards:
                self._arrays.setdefault(shard.device, []).append(_writable(shard.data))

    def write(self, write: WriteBlock) -> None:
        shape = self._param.shape(self._shards)
        for device, arrays in self._arrays.items():
            block = self._block_for(device, write)
            if block is None:
                continue
            if self._param.layer_prefixes:
                arrays = [array[write.place] for array in arrays]
            elif write.first_output:
                skipped = self.format.specs((write.first_output, *shape[1:]))
                arrays = [array[spec.shape[0] :] for array, spec in zip(arrays, skipped, strict=True)]
            whole = block if isinstance(block, QuantizedBlock) else self._joined(block, arrays)
            for array, packed in zip(arrays, self.format.pack(whole), strict=True):
                target = array[: len(packed)]
                # Pages that have never been written take no memory, and some arrays are nearly all zeros.
                if packed.any() or target.any():
                    target[...] = packed

    def close(self) -> Tree:
        """Returns the tree that has the new values."""
        if offload.is_in_host_memory(self._devices[0]):
            return jax.tree.unflatten(self._structure, self._leaves)
        for number, leaf in enumerate(self._own):
            old = self._leaves[leaf]
            shape, sharding = old.shape, old.sharding
            old.delete()  # The old array goes first, since the KV cache has taken all the memory that was left.
            new = [jax.device_put(arrays[number], device) for device, arrays in self._arrays.items()]
            self._leaves[leaf] = jax.make_array_from_single_device_arrays(shape, sharding, new).block_until_ready()
        return jax.tree.unflatten(self._structure, self._leaves)

    def _joined(self, sections: Sections, arrays: list[np.ndarray]) -> np.ndarray:
        """Returns the fused weight, in which the tensors that were not given stay as they are."""
        given = [np.asarray(section) for section in sections if section is not None]
        if len(given) == len(sections):
            return np.concatenate(given, dtype=np.float32) if len(given) > 1 else given[0]
        assert isinstance(self.format, Unpacks)
        whole = self.format.unpack(arrays, self._param.shape(self._shards)).astype(np.float32)
        ends = accumulate(tensor.shard_shape(self._shards)[0] for tensor in self._param.tensors)
        for end, section in zip(ends, sections, strict=True):
            if section is not None:
                whole[end - len(section) : end] = section
        return whole


def _writable(shard: Array) -> np.ndarray:
    """Returns the shard's own memory on a CPU, and otherwise a copy."""
    if not offload.is_in_host_memory(shard.device) or not shard.size:
        return offload.fetched(shard)
    memory: Any = (ctypes.c_char * shard.nbytes).from_address(shard.unsafe_buffer_pointer())
    return np.frombuffer(memory, shard.dtype).reshape(shard.shape)
