"""Tensor parallelism. Model code sees one shard's arrays, under `shard_map`, and meets the others only here.

A sharded array is its shards laid end to end along axis 0, whatever their layout, so a back end's packing needs to
know nothing of meshes.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

AXIS = "shards"
SHARDED, REPLICATED = PartitionSpec(AXIS), PartitionSpec()


def make_mesh(devices: Sequence[Any]) -> Mesh:
    # On a TPU, neighbours in the mesh should be neighbours on the board.
    ordered = mesh_utils.create_device_mesh((len(devices),), devices) if devices[0].platform == "tpu" else devices
    return Mesh(np.array(ordered), (AXIS,))


def whole_spec(local: Any, mesh: Mesh, partition: PartitionSpec) -> jax.ShapeDtypeStruct:
    shape = (mesh.size * local.shape[0], *local.shape[1:]) if partition == SHARDED else local.shape
    return jax.ShapeDtypeStruct(shape, local.dtype, sharding=NamedSharding(mesh, partition))


def replicated(tree: Any, mesh: Mesh) -> Any:
    """Each host places its own copy."""
    everywhere = NamedSharding(mesh, REPLICATED)
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, everywhere, lambda _: x), tree)


def shard_index(shards: int) -> Array | int:
    return lax.axis_index(AXIS) if shards > 1 else 0


def sum_shards(x: Array, shards: int) -> Array:
    return lax.psum(x, AXIS) if shards > 1 else x


def join_shards(x: Array, shards: int) -> Array:
    """Along the last axis."""
    return lax.all_gather(x, AXIS, axis=x.ndim - 1, tiled=True) if shards > 1 else x
