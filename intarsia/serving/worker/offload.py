"""Moves arrays between an accelerator and the host, shard by shard, with no program to compile."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Sharding

from intarsia.model.params import Tree


def is_in_host_memory(device: Any) -> bool:
    return device.platform == "cpu"


def fetched(shard: Array) -> np.ndarray:
    """Returns a copy on the host that shares nothing with the array."""
    # An array keeps what was fetched from it, even once it is deleted. This second handle takes that with it.
    return np.array(jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard]))


@dataclass(frozen=True)
class _Offloaded:
    shape: tuple[int, ...]
    sharding: Sharding
    by_device: dict[Any, np.ndarray]


def offloaded(tree: Tree) -> Tree:
    """Returns the tree with host copies in place of its arrays. A CPU's arrays stay as they are."""

    def offload(array: Array) -> Array | _Offloaded:
        shards = array.addressable_shards
        if is_in_host_memory(shards[0].device):
            return array
        return _Offloaded(array.shape, array.sharding, {shard.device: fetched(shard.data) for shard in shards})

    return jax.tree.map(offload, tree)


def restored(tree: Tree) -> Tree:
    """Puts what `offloaded` gave back on the devices, and waits, so that a lack of memory is raised here."""

    def restore(leaf: Array | _Offloaded) -> Array:
        if not isinstance(leaf, _Offloaded):
            return leaf
        shards = [jax.device_put(values, device) for device, values in leaf.by_device.items()]
        return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)

    return jax.block_until_ready(jax.tree.map(restore, tree))
