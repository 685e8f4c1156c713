"""Reads a caller's JAX arrays a block at a time, and leaves each block on the devices that hold the array."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding

from intarsia.model.loading.weight_files import Index, StoredTensor


def unchanged(array: Array) -> Array:
    return array


@dataclass(frozen=True, eq=False)
class DeviceTensor:
    """A JAX array, which `rearrange` gives the shape that the tensor has in a checkpoint.

    Only the block that is read is rearranged, so a trainer with another layout needs no second copy of its model.
    """

    array: Array
    rearrange: Callable[[Array], Array] = unchanged  # Each function has its own programs, so do not make one anew.

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return jax.eval_shape(self.rearrange, jax.ShapeDtypeStruct(self.array.shape, self.array.dtype)).shape

    def open(self, stays_on_device: bool) -> StoredTensor:
        def read(index: Index) -> Any:
            block = self._block(index)
            return block if stays_on_device else jax.device_get(block)

        return StoredTensor(self.shape, self.array.dtype, read)

    def _block(self, index: Index) -> Array:
        whole = (slice(None),) * (len(self.shape) - len(index))
        wanted = [range(size)[part] for size, part in zip(self.shape, index + whole, strict=True)]
        starts = np.array([part.start for part in wanted], np.int32)
        return _cut(_ready_to_cut(self.array), starts, tuple(map(len, wanted)), self.rearrange)


@partial(jax.jit, static_argnames=("sizes", "rearrange"))
def _cut(array: Array, starts: Array, sizes: tuple[int, ...], rearrange: Callable[[Array], Array]) -> Array:
    return lax.dynamic_slice(rearrange(array), list(starts), sizes)


def _ready_to_cut(array: Array) -> Array:
    """Returns the array in the device's own memory, and without explicit mesh axes, along which JAX refuses to cut."""
    sharding = array.sharding
    if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes:
        sharding = NamedSharding(Mesh(sharding.mesh.devices, sharding.mesh.axis_names), sharding.spec)
    elif sharding.memory_kind == "pinned_host":
        sharding = sharding.with_memory_kind("device")
    else:
        return array
    return jax.device_put(array, sharding)


def is_deleted(array: Any) -> bool:
    """Returns True for a JAX array that is gone, as one is that was donated to a training step."""
    if isinstance(array, DeviceTensor):
        array = array.array
    return isinstance(array, Array) and array.is_deleted()
